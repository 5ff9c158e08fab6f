"""Turn a request's `input` into a chat's messages."""

import reprlib
from typing import Any

from samplepool.cluster.model.chat_limits import MAX_MESSAGES
from samplepool.cluster.model.chat_messages import Message, text_part
from samplepool.cluster.openai.responses.reasoning import unpack_reasoning
from samplepool.sampling.errors import InvalidParameterError

NOTHING_STORED = "the server stores nothing, so send the whole conversation as input"

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def messages_of(items: object, instructions: str | None) -> list[Message]:
    """Raises InvalidParameterError, which says which item is at fault."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not (items or instructions):
        raise InvalidParameterError("input", "should be a text, or a list of at least one item")
    if len(items) > MAX_MESSAGES:
        raise InvalidParameterError("input", f"should have at most {MAX_MESSAGES} items")
    conversation = _ItemReader()
    for index, item in enumerate(items):
        try:
            conversation.add(item)
        except InvalidParameterError as error:
            raise InvalidParameterError(
                "input", f"{error} (in the item at index {index})"
            ) from None
    messages = conversation.messages()
    if not instructions:
        return messages
    # Templates may have room for only one system message, but get a developer's joined to it.
    for message in messages:
        if message["role"] not in ("system", "developer"):
            break
        message["role"] = "developer"
    return [{"role": "system", "content": instructions}, *messages]


class _ItemReader:
    """A model's turn is several items, and one message of a chat."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._turn: list[tuple[str, Any]] = []  # The open turn's items, as (field, value).
        self._calls: dict[str, tuple[int, str]] = {}  # By id: its place among all, and its name.
        self._call_count = 0
        self._results: list[tuple[int, Message]] = []  # Those since the last other item.

    def add(self, item: object) -> None:
        if not isinstance(item, dict):
            raise InvalidParameterError("item", "should be an object")
        is_reference = "id" in item and "role" not in item
        match item.get("type") or ("item_reference" if is_reference else "message"):
            case "message":
                self._add_message(item)
            case "reasoning":
                if text := _reasoning_of(item):
                    self._add_to_turn("reasoning", text)
            case "function_call":
                self._add_call(item)
            case "function_call_output":
                self._add_result(item)
            case "item_reference":
                raise InvalidParameterError("item_reference", f"not supported; {NOTHING_STORED}")
            case kind:
                raise InvalidParameterError("type", f"{reprlib.repr(kind)} is not supported")

    def messages(self) -> list[Message]:
        self._end_turn()
        self._end_results()
        return self._messages

    def _add_message(self, item: dict[str, Any]) -> None:
        if item.get("role") not in _ROLES:
            raise InvalidParameterError("role", f"should be one of {', '.join(_ROLES)}")
        texts = _texts_of(item, "content")
        if item["role"] == "assistant":
            if self._turn and self._turn[-1][0] == "content":
                self._end_turn()  # No output has two messages in a row.
            self._add_to_turn("content", "".join(texts))
            return
        self._end_turn()
        self._end_results()
        self._messages.append({"role": item["role"], "content": _content_of(texts)})

    def _add_call(self, item: dict[str, Any]) -> None:
        if item.get("namespace"):
            raise InvalidParameterError("namespace", "not supported")
        call_id = _text_field(item, "call_id")
        name = _text_field(item, "name")
        function = {"name": name, "arguments": _text_field(item, "arguments")}
        self._calls[call_id] = (self._call_count, name)
        self._call_count += 1
        self._add_to_turn("tool_calls", {"id": call_id, "type": "function", "function": function})

    def _add_result(self, item: dict[str, Any]) -> None:
        call_id = _text_field(item, "call_id")
        if call_id not in self._calls:
            problem = f"no earlier function_call has {reprlib.repr(call_id)}; {NOTHING_STORED}"
            raise InvalidParameterError("call_id", problem)
        self._end_turn()
        place, name = self._calls[call_id]
        content = _content_of(_texts_of(item, "output"))
        result = {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}
        self._results.append((place, result))

    def _add_to_turn(self, field: str, value: object) -> None:
        self._end_results()
        self._turn.append((field, value))

    def _end_turn(self) -> None:
        if not self._turn:
            return
        message: Message = {"role": "assistant"}
        for name in ("content", "reasoning", "tool_calls"):
            if values := [value for field, value in self._turn if field == name]:
                message[name] = values if name == "tool_calls" else "".join(values)
        self._messages.append(message)
        self._turn = []

    def _end_results(self) -> None:
        """Most templates write no ids, so that only its place ties a result to its call."""
        self._results.sort(key=lambda result: result[0])
        self._messages += [message for _, message in self._results]
        self._results = []


def _reasoning_of(item: dict[str, Any]) -> str:
    """The fullest form of it that the client has kept."""
    packed = item.get("encrypted_content")
    text = (
        (item.get("content") and "".join(_texts_of(item, "content")))
        or unpack_reasoning(packed)
        or (item.get("summary") and "\n\n".join(_texts_of(item, "summary")))
    )
    if packed and not text:
        raise InvalidParameterError("encrypted_content", "was not made by samplepool")
    return text or ""


def _text_field(item: dict[str, Any], name: str) -> str:
    if not isinstance(text := item.get(name), str):
        raise InvalidParameterError(name, "should be a string")
    return text


def _texts_of(item: dict[str, Any], name: str) -> list[str]:
    """The field holds a text, or a list of parts."""
    parts = item.get(name)
    if isinstance(parts, str):
        return [parts]
    if not isinstance(parts, list):
        raise InvalidParameterError(name, "should be a text, or a list of text parts")
    return [_text_of(part, name) for part in parts]


def _text_of(part: object, name: str) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind not in _TEXT_TYPES:
            problem = f"should be text; {reprlib.repr(kind)} is not supported"
            raise InvalidParameterError(name, problem)
        case {"text": str(text)}:
            return text
    raise InvalidParameterError(name, "should be a text, or a list of text parts")


def _content_of(texts: list[str]) -> str | list[dict[str, Any]]:
    return texts[0] if len(texts) == 1 else [text_part(text) for text in texts]
