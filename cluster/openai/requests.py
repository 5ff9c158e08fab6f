"""Read the body of an OpenAI request, for the server and for jobs alike."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.model.prompts import AnyPrompt, Chat, Text
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.validation import unknown_name

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

# OpenAI's fields that we do not apply, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
    "verbosity": (),
    "web_search_options": (),
    "store": (False,),
    # And vLLM's.
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "truncate_prompt_tokens": (),
    "priority": (0,),
    "cache_salt": (),
    "chat_template": (),
    "return_tokens_as_token_ids": (False,),
}
# They describe a request and do not change its output.
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
_LONG_JSON_CHARACTERS = 2**16
# The JSON parser holds the GIL except while it is in a Python function. With these hooks, other
# threads can run while it reads a long list of numbers.
_GIL_RELEASING_HOOKS: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
}


@dataclass(frozen=True, kw_only=True)
class OpenAIRequest:
    """One prompt's request in our own terms. `params` and `admit` raise InvalidParameterError."""

    prompt: AnyPrompt
    fields: dict[str, Any]  # For SamplingParams.
    echo: bool
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    def params(self, pool: PoolClient) -> SamplingParams:
        fields = self.fields
        if self.is_chat and "max_tokens" not in pool.sampling_params().model_fields_set:
            fields = {"max_tokens": None, **fields}  # As in OpenAI's API.
        return pool.sampling_params(**fields)

    def admit(self, pool: PoolClient, request_id: str | None) -> RequestState:
        return pool.admit(self.prompt, self.params(pool), request_id)


def load_object(text: str, name: str) -> dict[str, Any]:
    """Parse a JSON object. Raises InvalidParameterError, in which `name` stands for the text."""
    try:
        text.encode()  # Bytes that were not UTF-8 have become surrogates, on which this fails.
        hooks = _GIL_RELEASING_HOOKS if len(text) > _LONG_JSON_CHARACTERS else {}
        parsed = json.loads(text, object_pairs_hook=_without_repeats, **hooks)
    except UnicodeEncodeError:
        raise InvalidParameterError(name, "has bytes that are not UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"is not one JSON object: {error.msg} at column {error.pos + 1}"
        raise InvalidParameterError(name, problem) from None
    except InvalidParameterError:
        raise
    except (RecursionError, ValueError):
        raise InvalidParameterError(name, "is nested too deeply, or has a huge number") from None
    if not isinstance(parsed, dict):
        raise InvalidParameterError(name, "should be a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for name, value in pairs:
        if name in parsed:
            raise InvalidParameterError(name[:100], "is given twice")
        parsed[name] = value
    return parsed


def read_request(body: Mapping[str, Any], defaults: Mapping[str, Any]) -> OpenAIRequest:
    """As in OpenAI's API, a null field is a missing one, which `defaults` may fill in."""
    fields = {name: value for name, value in body.items() if value is not None}
    for name in _LABELS:
        fields.pop(name, None)
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in harmless:
            raise InvalidParameterError(name, "not supported")
    if take_switch(fields, "stream"):  # The server takes it out beforehand.
        raise InvalidParameterError("stream", "not supported in a job")
    return_token_ids = take_switch(fields, "return_token_ids")
    _translate_fields(fields, is_chat="messages" in fields)
    prompt = take_prompt(fields)
    fields = {**defaults, **fields}
    echo = _take_echo(fields, is_chat=isinstance(prompt, Chat))
    return OpenAIRequest(prompt=prompt, fields=fields, echo=echo, return_token_ids=return_token_ids)


def refuse_remaining(fields: Mapping[str, Any], known: tuple[str, ...]) -> None:
    """The `take_` functions remove the fields that they read, so any that is left is unknown."""
    if fields:
        raise unknown_name(next(iter(fields)), known)


def take_switch(fields: dict[str, Any], name: str, default: bool = False) -> bool:
    if (value := fields.pop(name, default)) not in (False, True):
        raise InvalidParameterError(name, "should be true or false")
    return bool(value)


def take_prompt(fields: dict[str, Any]) -> AnyPrompt:
    if sum(name in fields for name in ("prompt", "prompt_token_ids", "messages")) != 1:
        raise InvalidParameterError("prompt", "give either a prompt or messages")
    if "messages" in fields:
        variables = fields.pop("chat_template_kwargs", {})
        switches = {
            name: take_switch(fields, name) for name in _TEMPLATE_SWITCHES if name in fields
        }
        if isinstance(variables, dict):  # The tokenizer refuses anything else.
            variables = variables | switches
        return Chat(fields.pop("messages"), variables, take_switch(fields, "add_special_tokens"))
    add_special_tokens = take_switch(fields, "add_special_tokens", default=True)
    prompt = fields.pop("prompt" if "prompt" in fields else "prompt_token_ids")
    if isinstance(prompt, list) and all(isinstance(item, int) for item in prompt):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, str):
        raise InvalidParameterError("prompt", "should be one text or one list of token ids")
    return prompt if add_special_tokens else Text(prompt, False)


def _take_echo(fields: dict[str, Any], is_chat: bool) -> bool:
    """Whether to repeat the prompt. Its logprobs then come along with the output's."""
    echo = fields.pop("echo", False)
    allowed = (False,) if is_chat else (False, True)
    if echo not in allowed:
        raise InvalidParameterError("echo", "should be false, or true for a completion")
    if echo and fields.get("logprobs") is not None:
        fields.setdefault("prompt_logprobs", fields["logprobs"])
    return bool(echo)


def _translate_fields(fields: dict[str, Any], is_chat: bool) -> None:
    """Replace OpenAI's own sampling fields by ours."""
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise InvalidParameterError("max_completion_tokens", "differs from max_tokens")
    if is_chat and fields.get("logprobs") is True:
        fields["logprobs"] = fields.pop("top_logprobs", 0)
    elif fields.get("logprobs") is False:
        fields["logprobs"] = None
    if fields.pop("top_logprobs", 0):
        raise InvalidParameterError("top_logprobs", "needs a chat with logprobs set to true")
    if "response_format" in fields:
        structure = _structure_of(fields.pop("response_format"))
        if structure and fields.setdefault("structured_outputs", structure) is not structure:
            raise InvalidParameterError("response_format", "cannot go with structured_outputs")


def _structure_of(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return {"json": schema}
    problem = "should have the type text, json_object, or json_schema with json_schema.schema"
    raise InvalidParameterError("response_format", problem)
