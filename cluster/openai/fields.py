"""What becomes of the fields of OpenAI's and vLLM's requests that SamplingParams lacks.

Each is applied, or cannot change the output, or is refused by name.
"""

from collections.abc import Collection, Mapping
from typing import Any

from samplepool.cluster.answers.tools import AnswerOptions
from samplepool.sampling.errors import InvalidParameterError

# They cannot change the tokens or the text.
WITHOUT_EFFECT = (
    "model",
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "store",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",  # A guess at the output, which only makes it come sooner.
    # And vLLM's.
    "session_id",
    "stream_interval",
    "spaces_between_special_tokens",  # The tokenizer's own decoder decides that.
    "mm_payload",
    "return_mm_kwargs",
)
# We do not apply them. Each has the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "modalities": (["text"], []),
    "audio": (),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "answer_format": (),  # A chat fills it in.
    # And vLLM's.
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "chat_template": (),
    "request_id": (),
    "watermarking": (False,),
    "prompt_embeds": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "vllm_xargs": ({},),
    # And those of vLLM's earlier releases.
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}
_ADVICE = {
    "request_id": "send the header X-Request-Id, or in a job a custom_id",
    "guided_json": "use structured_outputs.json",
    "guided_regex": "use structured_outputs.regex",
    "guided_choice": "use structured_outputs.choice",
    "guided_grammar": "use structured_outputs.grammar",
}
_REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ANSWER_SWITCHES = ("parallel_tool_calls", "separate_reasoning", "include_reasoning")
_SCHEMA_LABELS = {"name", "description", "strict"}
# It stands for a top_p of 0. In any vocabulary, the best token alone has more of the mass.
_BEST_TOKEN_ONLY = 1e-9


def drop_idle_fields(fields: dict[str, Any]) -> None:
    """Remove those that ask for nothing, and refuse those that ask for what we cannot do."""
    for name in WITHOUT_EFFECT:
        fields.pop(name, None)
    for name, idle_values in UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in idle_values:
            advice = f"; {_ADVICE[name]}" if name in _ADVICE else ""
            raise InvalidParameterError(name, f"not supported{advice}")
    if fields.pop("best_of", 1) not in (1, fields.get("n")):
        raise InvalidParameterError("best_of", "not supported, unless it equals n")


def translate_sampling_fields(fields: dict[str, Any], is_chat: bool) -> None:
    """Replace OpenAI's own sampling fields and values by ours."""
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
    if fields.get("top_p") == 0 and fields["top_p"] is not False:
        fields["top_p"] = _BEST_TOKEN_ONLY
    if isinstance(stop := fields.get("stop"), str | list):  # Forms send "" for no stop.
        stops = [stop] if isinstance(stop, str) else stop
        fields["stop"] = [text for text in stops if text != ""]
    if "response_format" in fields:
        structure = structure_of(fields.pop("response_format"))
        if structure and fields.setdefault("structured_outputs", structure) is not structure:
            raise InvalidParameterError("response_format", "cannot go with structured_outputs")


def structure_of(response_format: object) -> dict[str, Any] | None:
    """The `structured_outputs` that it stands for, or None for plain text."""
    match _without_nulls(response_format):
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": dict(described), **rest} if not rest:
            if isinstance(described.get("schema"), dict):
                return {"json": described["schema"]}
            # The schema is optional. Any other key is more likely a schema in the wrong place.
            if "name" in described and _without_nulls(described).keys() <= _SCHEMA_LABELS:
                return {"json_object": True}
    problem = "should have the type text, json_object, or json_schema with json_schema.schema"
    raise InvalidParameterError("response_format", problem)


def take_answer_options(fields: dict[str, Any], is_chat: bool) -> AnswerOptions:
    """Remove the fields about calls and reasoning. Tools that may not be called stay behind."""
    options = {name: fields.pop(name) for name in _ANSWER_SWITCHES if name in fields}
    if fields.get("tool_choice") != "none":
        options["tools"] = _take_objects(fields, "tools") or None
        options["tool_choice"] = fields.pop("tool_choice", None)
    taken = AnswerOptions(**options)
    if not is_chat:
        if taken.tools or taken.tool_choice not in (None, "auto"):
            raise InvalidParameterError("tools" if taken.tools else "tool_choice", "needs messages")
        if taken.separate_reasoning or not taken.include_reasoning:
            name = "separate_reasoning" if taken.separate_reasoning else "include_reasoning"
            raise InvalidParameterError(name, "needs messages")
    return taken


def take_template_fields(fields: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """Remove the fields that a chat template may write into the prompt, and return them."""
    functions = _take_tools(fields, "functions", "function_call")
    tools = _take_tools(fields, "tools", "tool_choice")
    taken = {
        "tools": tools + [{"type": "function", "function": function} for function in functions],
        "documents": _take_objects(fields, "documents"),
    }
    template_fields: dict[str, Any] = {name: items for name, items in taken.items() if items}
    if "reasoning_effort" in fields:
        if (effort := fields.pop("reasoning_effort")) not in _REASONING_EFFORTS:
            problem = f"should be one of {', '.join(_REASONING_EFFORTS)}"
            raise InvalidParameterError("reasoning_effort", problem)
        if is_chat or effort != "none":
            template_fields["reasoning_effort"] = effort
    if template_fields and not is_chat:
        raise InvalidParameterError(next(iter(template_fields)), "needs messages")
    return template_fields


def template_variables(template_fields: Mapping[str, Any], read: Collection[str]) -> dict[str, Any]:
    """The variables that vLLM's server would pass, less those that the template does not `read`."""
    variables = dict(template_fields)
    effort = variables.get("reasoning_effort")
    if effort:
        variables["enable_thinking"] = effort != "none"
    # A model needs no knowledge of tools that it may not call, or of reasoning that it may not do.
    optional = {"tools", "enable_thinking"}
    if effort == "none":
        optional.add("reasoning_effort")
    unread = [name for name in variables if name not in read]
    for name in unread:
        if name not in optional:
            raise InvalidParameterError(name, "not supported by this model's chat template")
        del variables[name]
    return variables


def _take_tools(fields: dict[str, Any], name: str, choice_name: str) -> list[Any]:
    """Those that are only shown to the model. No answer has the outdated `function_call`."""
    choice = fields.pop(choice_name, "auto")
    if choice not in ("none", "auto"):
        raise InvalidParameterError(choice_name, "not supported; use tools and tool_choice")
    tools = _take_objects(fields, name)
    if tools and choice != "none":
        raise InvalidParameterError(name, f"not supported, unless {choice_name} is none; use tools")
    return tools


def _take_objects(fields: dict[str, Any], name: str) -> list[Any]:
    items = fields.pop(name, [])
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise InvalidParameterError(name, "should be a list of objects")
    return items


def _without_nulls(value: object) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}
