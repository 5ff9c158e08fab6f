"""Read the body of an OpenAI request, for the server and for jobs alike."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from samplepool.cluster import limits
from samplepool.cluster.client import PoolClient
from samplepool.cluster.model.prompts import AnyPrompt, Chat, Text
from samplepool.cluster.openai.fields import (
    drop_idle_fields,
    take_answer_options,
    take_template_fields,
    template_variables,
    translate_sampling_fields,
)
from samplepool.cluster.openai.json_size import check_json_size
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.validation import unknown_name

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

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
    template_fields: Mapping[str, Any] = field(default_factory=dict)  # Such as `tools`.

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    def params(self, pool: PoolClient) -> SamplingParams:
        fields = self.fields
        if self.is_chat and "max_tokens" not in pool.sampling_params().model_fields_set:
            fields = {"max_tokens": None, **fields}  # As in OpenAI's API.
        return pool.sampling_params(**fields)

    def prompt_for(self, pool: PoolClient) -> AnyPrompt:
        """The prompt, with those of `template_fields` that the model's chat template reads."""
        chat = self.prompt
        if not (self.template_fields and isinstance(chat, Chat) and pool.tokenizer):
            return chat
        if not isinstance(chat.variables, Mapping):  # The template refuses that.
            return chat
        read = pool.tokenizer.chat.variables_read({**self.template_fields, **chat.variables})
        variables = template_variables(self.template_fields, read)
        return replace(chat, variables={**variables, **chat.variables})

    def prompt_values(self, params: SamplingParams, prompt_tokens: int) -> int:
        """How many values the answer has about prompts of that many tokens in all."""
        repeats_prompt = self.echo or self.return_token_ids
        return limits.prompt_values(
            params, prompt_tokens, is_chat=self.is_chat, repeats_prompt=repeats_prompt
        )

    def check_prompt_values(self, params: SamplingParams, prompt_tokens: int) -> None:
        cause = "n" if params.prompt_logprobs is None else "prompt_logprobs"
        values = self.prompt_values(params, prompt_tokens)
        limits.check_prompt_values(values, "echo" if self.echo else cause)

    def admit(self, pool: PoolClient, request_id: str | None) -> RequestState:
        """For a job, which holds the answer until it is whole."""
        state = pool.admit(self.prompt_for(pool), self.params(pool), request_id)
        prompt_tokens = len(state.prompt_token_ids)
        self.check_prompt_values(state.params, prompt_tokens)
        values = self.prompt_values(state.params, prompt_tokens)
        values += limits.expected_output_values(state.params, state.max_tokens)
        limits.check_answer_values(values, can_stream=False)
        return state


def load_object(text: str, name: str) -> dict[str, Any]:
    """Parse a JSON object. Raises InvalidParameterError, in which `name` stands for the text."""
    try:
        # Bytes that were not UTF-8 have become surrogates, which cannot be encoded.
        check_json_size(text.encode(), name)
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
    is_chat = "messages" in fields
    drop_idle_fields(fields)
    if take_switch(fields, "stream"):  # The server takes it out beforehand.
        raise InvalidParameterError("stream", "not supported in a job")
    return_token_ids = take_switch(fields, "return_token_ids")
    return_tokens_as_token_ids = take_switch(fields, "return_tokens_as_token_ids")
    options = take_answer_options(fields, is_chat)
    template_fields = take_template_fields(fields, is_chat)
    translate_sampling_fields(fields, is_chat)
    prompt = take_prompt(fields)
    if isinstance(prompt, Chat):
        prompt = replace(prompt, options=options)
    fields = {**defaults, **fields}
    echo = _take_echo(fields, is_chat)
    return OpenAIRequest(
        prompt=prompt,
        fields=fields,
        echo=echo,
        return_token_ids=return_token_ids,
        return_tokens_as_token_ids=return_tokens_as_token_ids,
        template_fields=template_fields,
    )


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
    elif echo and fields.get("logprob_token_ids"):
        fields.setdefault("prompt_logprobs", 0)
    return bool(echo)
