"""Read a chat's `tools` and `tool_choice`, which have OpenAI's shapes."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answer_format import MAX_TOOLS, AnswerFormat, CallableTool

_CHOICES = (
    'should be auto, none, required, {"type": "function", "function": {"name": ...}}, '
    "or allowed_tools"
)
_FUNCTION_KEYS = {"name", "description", "parameters", "strict"}


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """What a chat asks of its answer, as its caller gave it."""

    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    separate_reasoning: bool | None = None
    include_reasoning: bool = True
    separates_by_default: bool = True  # False in a job that began with reasoning in its texts.


def calls_asked_for(options: AnswerOptions) -> AnswerFormat:
    """It says nothing of reasoning yet. Raises InvalidParameterError."""
    for name in ("parallel_tool_calls", "separate_reasoning", "include_reasoning"):
        if getattr(options, name) not in (True, False, None):
            raise InvalidParameterError(name, "should be true or false")
    choice = "auto" if options.tool_choice is None else options.tool_choice
    if choice == "none" or (choice == "auto" and not options.tools):
        return AnswerFormat()
    tools = _read_tools(options.tools or [])
    is_parallel = options.parallel_tool_calls is not False
    match choice:
        case "auto" | "required":
            calls, names = choice, list(tools)
        case {"type": "function", "function": {"name": str(name)}}:
            calls, names = "required", [name]
            is_parallel = False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)},
        }:
            calls = "allowed" if mode == "auto" else mode
            names = [_function_of(tool, "tool_choice").get("name", "") for tool in allowed]
        case _:
            raise InvalidParameterError("tool_choice", _CHOICES)
    if not (names and tools):
        raise InvalidParameterError("tool_choice", "needs at least one tool to choose from")
    for name in names:
        if not isinstance(name, str) or name not in tools:
            raise InvalidParameterError("tool_choice", f"no tool is named {reprlib.repr(name)}")
    chosen = tuple(tools[name] for name in dict.fromkeys(names))
    return AnswerFormat(tools=chosen, calls=calls, parallel_tool_calls=is_parallel)


def _read_tools(given: Sequence[Any]) -> dict[str, CallableTool]:
    if len(given) > MAX_TOOLS:
        raise InvalidParameterError("tools", f"should have at most {MAX_TOOLS} items")
    tools = {}
    for index, item in enumerate(given):
        function = _function_of(item, "tools")
        try:
            _refuse_stray_keys(item, function)
            tool = CallableTool(
                name=function.get("name", ""),
                parameters=function.get("parameters"),
                strict=function.get("strict") or False,
            )
        except InvalidParameterError as error:
            raise InvalidParameterError(
                "tools", f"{error} (in the tool at index {index})"
            ) from None
        if tool.name in tools:
            raise InvalidParameterError("tools", f"two have the name {tool.name!r}")
        tools[tool.name] = tool
    return tools


def _refuse_stray_keys(tool: dict[str, Any], function: dict[str, Any]) -> None:
    """Other keys are for the template. These would leave calls without the constraint meant."""
    for key in ("parameters", "strict"):
        if tool.get(key) and tool[key] != function.get(key):
            raise InvalidParameterError(key, "belongs inside function")
    if function.get("parameters") is None:
        for key, value in function.items():
            if key not in _FUNCTION_KEYS and isinstance(value, dict) and "properties" in value:
                raise InvalidParameterError("parameters", f"is missing; is it {reprlib.repr(key)}?")


def _function_of(tool: object, field: str) -> dict[str, Any]:
    match tool:
        case {"type": kind} if kind != "function":
            problem = f"the type {reprlib.repr(kind)} is not supported; only function is"
            raise InvalidParameterError(field, problem)
        case {"function": dict(function)}:
            return function
    raise InvalidParameterError(field, 'each should be {"type": "function", "function": {...}}')
