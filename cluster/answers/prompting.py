"""Put tools, calls and results into the messages' text, for a template that has no place for them.

This wording is a stored format: a seeded request's tokens depend on it.
"""

import json
from collections.abc import Sequence
from typing import Any

from samplepool.cluster.answers.call_formats import CallFormat, ParsedCall
from samplepool.sampling.errors import InvalidParameterError

Message = dict[str, Any]

_EXAMPLE = ParsedCall("TOOL_NAME", '{"ARGUMENT_NAME": "VALUE"}')
_INSTRUCTIONS = """\
You can call these tools. Each line describes one, with a JSON Schema for its arguments.

{tools}

To call a tool, write the following, and then wait for its result:

{example}"""


def with_tools_described(
    messages: list[Message], tools: Sequence[Any], form: CallFormat, has_system_role: bool
) -> list[Message]:
    """They go after the system message, or else before the first message's text."""
    lines = "\n".join(_as_json(tool.get("function", tool)) for tool in tools)
    text = _INSTRUCTIONS.format(tools=lines, example=form.write([_EXAMPLE]))
    first, *later = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": _joined(_text_of(first), text)}, *later]
    if has_system_role:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": _joined(text, _text_of(first))}, *later]


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    written = []
    for message in messages:
        if isinstance(message.get("tool_calls"), list):
            try:
                calls = form.write([_parsed(call) for call in message["tool_calls"]])
            except (ValueError, RecursionError):
                problem = "a tool call should have a name, and a JSON object as its arguments"
                raise InvalidParameterError("messages", problem) from None
            content = "\n".join(filter(None, (_text_of(message), calls)))
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = content
        written.append(message)
    return written


def with_results_as_user(messages: list[Message]) -> list[Message]:
    """Results that follow each other share a turn, since such templates want roles to alternate."""
    written: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            text = f"<tool_response>\n{_text_of(message)}\n</tool_response>"
            if follows_result:
                text = f"{written.pop()['content']}\n{text}"
            message = {"role": "user", "content": text}
        written.append(message)
        follows_result = is_result
    return written


def _parsed(call: Any) -> ParsedCall:
    match call.get("function", call) if isinstance(call, dict) else None:
        case {"name": str(name), **others}:
            given = others.get("arguments") or "{}"
            return ParsedCall(name, given if isinstance(given, str) else _as_json(given))
    raise ValueError


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True)


def as_text(content: str | list[dict[str, Any]]) -> str:
    """A message's content, which may be a list of text parts."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _text_of(message: Message) -> str:
    return as_text(message.get("content") or "")


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
