"""Find what a template leaves out of a chat.

Looking for a message's text in the prompt would not do: "a" is in any prompt, and templates trim
and escape what they write. So the template runs once more, on a copy of the chat in which each text
has a unique marker at either end. What comes of that run is read for markers, and is never sampled.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from samplepool.cluster.model.chat_messages import REASONING_FIELDS, Message, Warn, function_of
from samplepool.cluster.model.chat_program import TemplateFailedError
from samplepool.sampling.errors import InvalidParameterError

Write = Callable[[list[Message]], str]

# Markers are digits, which come through any change of case or escaping. No client can guess them.
_PREFIX = str(10**11 + secrets.randbelow(9 * 10**11))
_MARKER = re.compile(rf"{_PREFIX}\d{{7}}")
_CLOSING_TAG = re.compile(r"</|\[/|\|>")  # As in </think>, [/THINK] and <|end|>.
# They describe a message or a part, and no model is meant to read them.
_LABELS = {"annotations", "parsed", "logprobs", "cache_control", "prompt_cache_breakpoint"}
# OpenAI's schema makes a result name its call, by `tool_call_id` or `name`. Most templates go by
# the order alone, and a client could do nothing about a warning of that.
_RESULT_ROLES = ("tool", "function")
_NAMES_SHOWN = 8
_MAX_SEARCHED_CHARACTERS = 2**24


@dataclass
class _Markers:
    """Those of one message, by what they are in."""

    content: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    name: list[str] = field(default_factory=list)


def check_written(
    messages: list[Message], roles: Mapping[int, str], prompt: str, write: Write, warn: Warn
) -> None:
    """Raises InvalidParameterError if `prompt`, which is `write(messages)`, lacks a message.

    A smaller loss is a warning. `roles` has each message's index and role in the request.
    """
    marking = _Marking()
    marked = [marking.mark(message) for message in messages]
    try:
        found = set(_MARKER.findall(write(marked)))
    except (TemplateFailedError, InvalidParameterError):  # The markers may tip it over a limit.
        warn("fails on a marked copy of a chat, so it is not known whether it drops a message")
        return

    dropped = []
    for index, (message, markers) in enumerate(zip(messages, marking.markers, strict=True)):
        if markers.content and found.isdisjoint(markers.content + markers.calls):
            dropped.append(index)
        else:
            _warn_of_losses(message, markers, found, warn)
    dropped = dropped or _skipped_for_its_text(messages, prompt, write)
    if not dropped:
        return
    index = list(roles)[dropped[0]]
    role = roles[index][:100]
    if not _have_no_effect(dropped, messages, prompt, write):
        warn(f"acts on the text of a message with the role {role!r}, and may not write it")
        return
    problem = f"the chat template drops the message at index {index}, with the role {role!r}"
    more = f", and {len(dropped) - 1} more" if len(dropped) > 1 else ""
    raise InvalidParameterError("messages", problem + more)


def unread_fields(messages: list[Message], words: Collection[str]) -> set[str]:
    """The fields that hold something, and that a template with these `words` never asks for."""
    names = {name for message in messages for name, value in message.items() if value}
    names.discard("tool_call_id")
    if any(name in words for name in REASONING_FIELDS):
        names.difference_update(REASONING_FIELDS)  # It may well strip that of earlier turns.
    elif "reasoning_content" in names:
        names.discard("thinking")  # That is our copy.
    names -= {"role", "content", "name", "tool_calls"}  # Markers tell what becomes of these.
    return {name for name in names - _LABELS if name not in words}


def unread_part_fields(messages: list[Message], words: Collection[str]) -> set[str]:
    contents = [message.get("content") for message in messages]
    parts = (part for content in contents if isinstance(content, list) for part in content)
    names = {name for part in parts for name, value in part.items() if value}
    return {name for name in names - _LABELS - {"type", "text"} if name not in words}


def listed(names: Iterable[object]) -> str:
    """Users chose these names, so a log gets them quoted and cut short."""
    quoted = sorted(repr(str(name)[:100]) for name in names)
    more = f" and {len(quoted) - _NAMES_SHOWN} more" if len(quoted) > _NAMES_SHOWN else ""
    return ", ".join(quoted[:_NAMES_SHOWN]) + more


def _warn_of_losses(message: Message, markers: _Markers, found: set[str], warn: Warn) -> None:
    where = f"a message with the role {message['role'][:100]!r}"
    if not found.issuperset(markers.calls):
        warn(f"drops some or all of the tool_calls of {where}")
    if not found.issuperset(markers.name):
        warn(f"drops the name of {where}")
    if found.issuperset(markers.content):
        return
    if found.isdisjoint(markers.content):
        warn(f"drops the content of {where} that also has tool_calls")
        return
    keeps_answer = message["role"] == "assistant" and markers.content[-1] in found
    strips_reasoning = keeps_answer and _CLOSING_TAG.search(str(message["content"]))
    if not strips_reasoning:
        warn(f"drops a part of the content of {where}")


def _skipped_for_its_text(messages: list[Message], prompt: str, write: Write) -> list[int]:
    """Markers would hide a message from a test such as `content.startswith("#")`.

    Templates write these two roles' texts unescaped, so one that is missing is worth a run.
    """
    searches = _MAX_SEARCHED_CHARACTERS // (len(prompt) + 1)
    for index, message in enumerate(messages[:searches]):
        text = message.get("content") if message["role"] in ("system", "user") else None
        if isinstance(text, str) and text.strip() not in prompt:
            return [index] if _gives(prompt, _without([index], messages), write) else []
    return []


def _have_no_effect(indices: list[int], messages: list[Message], prompt: str, write: Write) -> bool:
    """A message that is not written may yet act as a switch, as "/no_think" does."""
    changed = list(messages)
    for index in indices:
        content = _map_texts(messages[index]["content"], lambda _: _PREFIX)
        changed[index] = messages[index] | {"content": content}
    return _gives(prompt, changed, write) or _gives(prompt, _without(indices, messages), write)


def _without(indices: list[int], messages: list[Message]) -> list[Message]:
    left_out = set(indices)
    return [message for index, message in enumerate(messages) if index not in left_out]


def _gives(prompt: str, messages: list[Message], write: Write) -> bool:
    try:
        return write(messages) == prompt
    except TemplateFailedError:
        return False


def _map_texts(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return change(content)
    return [part | {"text": change(part["text"])} for part in content]


class _Marking:
    """Makes marked copies of messages, and keeps each one's markers."""

    def __init__(self) -> None:
        self.markers: list[_Markers] = []
        self._count = 0

    def mark(self, message: Message) -> Message:
        markers = _Markers()
        self.markers.append(markers)
        marked = dict(message)
        if content := message.get("content"):
            marked["content"] = _map_texts(content, lambda text: self._around(text, markers))
        if (name := message.get("name")) and message["role"] not in _RESULT_ROLES:
            marked["name"] = f"{name}{self._new(markers.name)}"
        if isinstance(calls := message.get("tool_calls"), list):
            marked["tool_calls"] = [self._mark_call(call, markers) for call in calls]
        elif calls:
            marked["tool_calls"] = self._mark_value(calls, markers)
        return marked

    def _around(self, text: str, markers: _Markers) -> str:
        if not text or text.isspace():  # Nothing is lost with it.
            return text
        return self._new(markers.content) + text + self._new(markers.content)

    def _mark_call(self, call: Any, markers: _Markers) -> Any:
        """Its id stays as it is, since templates check its length and match results by it."""
        given = function_of(call)
        if given is None:
            return self._mark_value(call, markers)
        function = given | {"name": f"{given['name']}{self._new(markers.calls)}"}
        if given.get("arguments"):
            function["arguments"] = self._mark_value(given["arguments"], markers)
        return function if given is call else call | {"function": function}

    def _mark_value(self, value: Any, markers: _Markers) -> Any:
        if isinstance(value, str):
            return value + self._new(markers.calls)
        if isinstance(value, dict):
            return value | {"marker": self._new(markers.calls)}
        return value

    def _new(self, markers: list[str]) -> str:
        self._count += 1
        markers.append(f"{_PREFIX}{self._count:07}")
        return markers[-1]
