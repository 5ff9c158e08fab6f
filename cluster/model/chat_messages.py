"""Read messages as OpenAI's clients send them. Nothing here depends on the model's template."""

import reprlib
import unicodedata
from collections.abc import Callable
from typing import Any

from samplepool.sampling.errors import InvalidParameterError

Message = dict[str, Any]
Warn = Callable[[str], None]

ROLES = ("system", "developer", "user", "assistant", "tool")
# The names under which clients send an assistant's reasoning, and templates read it.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_TEXT_TYPES = (None, "text", "input_text", "output_text")


class StandIn(str):
    """What a template sees in place of an object, such as "<Image>". It never counts as text."""


def read_message(given: object) -> Message:
    """`given` is plain data. The result's content is text or a list of text parts, or is absent."""
    if not isinstance(given, dict) or not _is_text(given.get("role")):
        raise InvalidParameterError("messages", "each should have a role and a content")
    _refuse_near_miss(given["role"])
    # Templates ask whether a field is there, so one that says nothing has to go.
    message = {name: value for name, value in given.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)

    content = message.get("content")
    if isinstance(content, list | tuple):
        message["content"] = [_read_part(part) for part in content] or ""
    elif content is None and message.get("audio"):
        raise InvalidParameterError("messages", "content should be text; audio is not supported")
    elif content is None and message["role"] in ("assistant", "function"):
        pass  # OpenAI's schema lets these two have none.
    elif not _is_text(content):
        raise InvalidParameterError("messages", "content should be text, or a list of text parts")

    for name in REASONING_FIELDS:
        if name in message:  # It gets the names that transformers gives it.
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def function_of(call: object) -> dict[str, Any] | None:
    """What holds a tool call's name and arguments. Some templates take it with no wrapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) and "name" in function else None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, StandIn)


def _refuse_near_miss(role: str) -> None:
    """A template may write any role as it stands, so a near miss would change the prompt."""
    meant = unicodedata.normalize("NFKC", role[:100]).lower().strip(" .:\t\n")
    if meant in ROLES and meant != role:
        raise InvalidParameterError("messages", f"role {role[:100]!r} should be {meant!r}")


def _read_part(part: Any) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)} if _is_text(text):
            return text_part(text)
        case {"type": kind} if kind not in _TEXT_TYPES:
            problem = f"content should be text; {reprlib.repr(kind)} is not supported"
            raise InvalidParameterError("messages", problem)
        case {"text": str(text)} if _is_text(text):
            return dict(part) | text_part(text)
    raise InvalidParameterError("messages", "content should be text, or a list of text parts")
