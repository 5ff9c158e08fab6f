"""Turn the body of a request for a response into that of a chat completion.

Fields that are not named here go on unchanged, and the chat applies or refuses them.
"""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samplepool.cluster.openai.requests import refuse_remaining, take_switch
from samplepool.cluster.openai.responses.input_items import NOTHING_STORED, messages_of
from samplepool.sampling.errors import InvalidParameterError

RESPONSES = "/v1/responses"

# Each has the values that ask for nothing, and the reason for refusing any other.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "previous_response_id": ((), NOTHING_STORED),
    "conversation": ((), NOTHING_STORED),
    "prompt": ((), "the server stores no prompts, so send instructions and input"),
    "background": ((False,), "the server stores no responses; use a batch job"),
    "background_options": (({},), "the server stores no responses; use a batch job"),
    "context_management": (([],), "the server does not compact conversations"),
    "truncation": (("disabled",), "the server drops no items"),
    "n": ((1,), "a response has one output"),
    # And a chat's names for what has another name here.
    "messages": ((), "use input"),
    "max_completion_tokens": ((), "use max_output_tokens"),
    "response_format": ((), "use text.format"),
    "reasoning_effort": ((), "use reasoning.effort"),
    "verbosity": ((), "use text.verbosity"),
    "logprobs": ((False,), "use top_logprobs, or include message.output_text.logprobs"),
    "functions": (([],), "use tools"),
    "function_call": ((), "use tool_choice"),
}
# They are about hosted tools, images and storage, of which there are none.
_WITHOUT_EFFECT = ("max_tool_calls", "image", "access_programs", "storage_routing")
_LOGPROBS = "message.output_text.logprobs"
_PACKED_REASONING = "reasoning.encrypted_content"
_INCLUDABLE = (
    _LOGPROBS,
    _PACKED_REASONING,
    # No output has the items that these add to.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
# The fields that a response repeats, each with its value for a request that leaves it out.
_REPEATED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
# For a chat's field that an error may name, the one that it may have been made from.
_NAMES_AS_WRITTEN = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "structured_outputs": "text.format",
    "verbosity": "text.verbosity",
}
_CHARACTERS_PER_VALUE = 16


@dataclass(frozen=True, kw_only=True, eq=False)  # A job needs it to be hashable.
class ResponseOptions:
    """What a response needs to know of its request, other than the chat."""

    repeated: Mapping[str, Any]
    repeated_values: int  # About how many JSON values `repeated` counts for.
    packs_reasoning: bool
    names: Mapping[str, str]  # Of fields as the client wrote them, by the chat's names.

    def as_written(self, error: InvalidParameterError) -> InvalidParameterError:
        """The chat's error, about the field that the client wrote."""
        return type(error)(self.names.get(error.field, error.field), error.problem)


def as_chat(body: Mapping[str, Any]) -> tuple[dict[str, Any], ResponseOptions]:
    """A chat completion's body. Raises InvalidParameterError."""
    given = _object(body, "body")
    fields = dict(given)
    _drop_idle_fields(fields)
    _check_metadata(fields.get("metadata", {}))
    instructions = fields.pop("instructions", None)
    if not isinstance(instructions, str | None):
        raise InvalidParameterError("instructions", "should be a string")
    fields["messages"] = messages_of(fields.pop("input", []), instructions)
    fields["n"] = 1  # Whatever the default of the server or the job.
    fields.setdefault("separate_reasoning", True)
    if "max_output_tokens" in fields:
        fields["max_completion_tokens"] = fields.pop("max_output_tokens")
    included = _included(fields.pop("include", []))
    if _LOGPROBS in included or fields.get("top_logprobs"):
        fields["logprobs"] = True
    fields |= _text_fields(fields.pop("text", {}))
    fields |= _reasoning_fields(fields.pop("reasoning", {}))
    if "tools" in fields:
        fields["tools"] = _chat_tools(fields["tools"], "tools")
    if "tool_choice" in fields:
        fields["tool_choice"] = _chat_tool_choice(fields["tool_choice"])

    repeated = json.dumps({name: given.get(name, usual) for name, usual in _REPEATED.items()})
    options = ResponseOptions(
        # Python's parser lets NaN into a schema, but an answer has to be JSON.
        repeated=json.loads(repeated, parse_constant=lambda _: None),
        repeated_values=len(repeated) // _CHARACTERS_PER_VALUE,
        packs_reasoning=_PACKED_REASONING in included,
        names={name: own for name, own in _NAMES_AS_WRITTEN.items() if name not in given},
    )
    return fields, options


def chat_format(text_format: object) -> object:
    """The `response_format` for a `text.format`. The chat checks it."""
    match text_format:
        case {"type": "json_schema", **described}:
            return {"type": "json_schema", "json_schema": described}
    return text_format


def _drop_idle_fields(fields: dict[str, Any]) -> None:
    for name in _WITHOUT_EFFECT:
        fields.pop(name, None)
    for name, (idle_values, reason) in _UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in idle_values:
            raise InvalidParameterError(name, f"not supported; {reason}")


def _check_metadata(metadata: object) -> None:
    if not (isinstance(metadata, dict) and all(isinstance(x, str) for x in metadata.values())):
        raise InvalidParameterError("metadata", "should be an object whose values are strings")


def _included(names: object) -> list[str]:
    if not isinstance(names, list):
        raise InvalidParameterError("include", "should be a list of names")
    for name in names:
        if name not in _INCLUDABLE:
            problem = f"has {reprlib.repr(name)}; it may have {_LOGPROBS} and {_PACKED_REASONING}"
            raise InvalidParameterError("include", problem)
    return names


def _text_fields(given: object) -> dict[str, Any]:
    text = _object(given, "text")
    fields = {}
    if "format" in text:
        text_format = _object(text.pop("format"), "text.format")
        if text_format.get("type") not in ("text", "json_object", "json_schema"):
            problem = "should have the type text, json_object or json_schema"
            raise InvalidParameterError("text.format", problem)
        if text_format["type"] == "json_schema" and not isinstance(text_format.get("schema"), dict):
            raise InvalidParameterError("text.format", "should have a schema beside its type")
        fields["response_format"] = chat_format(text_format)
    if "verbosity" in text:
        fields["verbosity"] = text.pop("verbosity")
    _refuse_remaining(text, ("format", "verbosity"), "text")
    return fields


def _reasoning_fields(given: object) -> dict[str, Any]:
    reasoning = _object(given, "reasoning")
    for name in ("summary", "generate_summary"):  # The output has the reasoning itself instead.
        if reasoning.pop(name, "auto") not in ("auto", "concise", "detailed"):
            raise InvalidParameterError(f"reasoning.{name}", "should be auto, concise or detailed")
    for name, usual in (("context", "auto"), ("mode", "standard")):
        if reasoning.pop(name, usual) != usual:
            raise InvalidParameterError(f"reasoning.{name}", f"not supported, other than {usual}")
    effort = reasoning.pop("effort", None)
    _refuse_remaining(reasoning, ("effort", "summary", "context", "mode"), "reasoning")
    return {} if effort is None else {"reasoning_effort": effort}


def _chat_tools(tools: object, field: str) -> list[dict[str, Any]]:
    if not isinstance(tools, list):
        raise InvalidParameterError(field, "should have a list of tools")
    converted = []
    for index, tool in enumerate(tools):
        try:
            converted.append({"type": "function", "function": _function_of(tool)})
        except InvalidParameterError as error:
            raise InvalidParameterError(field, f"{error} (in the tool at index {index})") from None
    return converted


def _function_of(given: object) -> dict[str, Any]:
    """Its fields are in one order, so that the prompt does not depend on the client's."""
    tool = _object(given, "tool")
    if (kind := tool.pop("type", None)) != "function":
        problem = f"{reprlib.repr(kind)} is not supported, only 'function'"
        raise InvalidParameterError("type", problem)
    if not isinstance(tool.get("name"), str):
        raise InvalidParameterError("name", "should be a string, beside the type")
    for name in ("defer_loading", "async"):
        if take_switch(tool, name):
            raise InvalidParameterError(name, "not supported")
    if tool.pop("allowed_callers", ["direct"]) != ["direct"]:
        raise InvalidParameterError("allowed_callers", "not supported, other than direct")
    tool.pop("output_schema", None)  # No chat template has a place for it.
    function = {name: tool.pop(name) for name in _FUNCTION_FIELDS if name in tool}
    refuse_remaining(tool, _FUNCTION_FIELDS)
    return function


def _chat_tool_choice(choice: object) -> object:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            allowed = {"mode": mode, "tools": _chat_tools(tools, "tool_choice")}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": kind} if kind not in ("function", "allowed_tools"):
            problem = f"the type {reprlib.repr(kind)} is not supported"
            raise InvalidParameterError("tool_choice", problem)
    problem = "should be auto, none, required, a function with its name, or allowed_tools"
    raise InvalidParameterError("tool_choice", problem)


def _object(value: object, name: str) -> dict[str, Any]:
    """A copy without the nulls, which stand for missing fields."""
    if not isinstance(value, Mapping):
        raise InvalidParameterError(name, "should be an object")
    return {key: item for key, item in value.items() if item is not None}


def _refuse_remaining(fields: Mapping[str, Any], known: tuple[str, ...], parent: str) -> None:
    try:
        refuse_remaining(fields, known)
    except InvalidParameterError as error:
        raise InvalidParameterError(f"{parent}.{error.field}", error.problem) from None
