"""Put a message in the form that a template takes.

Templates differ in their roles, in whether content is text or a list of parts, and in whether a
tool call's arguments are JSON text or a mapping. Each question is settled once for a template, by
running it on a small sample and looking for the sample's text in what it writes.
"""

import functools
import itertools
import json
from contextlib import suppress
from datetime import date
from typing import Any, Literal, NamedTuple

from samplepool.cluster.answers.prompting import as_text
from samplepool.cluster.model.chat_limits import PlainCopier
from samplepool.cluster.model.chat_messages import ROLES, Message, Warn, function_of, text_part
from samplepool.cluster.model.chat_program import TemplateFailedError, TemplateProgram

_ContentForm = Literal["text", "one part", "several parts"]

# The samples' texts are digits, which come through any change of case or escaping.
_TEXT = "73920184"
_MORE_TEXT = "48102937"
_HIDDEN = "90417283"  # Only a template that prints a part as raw data writes this.
_CONTENTS: dict[_ContentForm, Any] = {
    "text": _TEXT,
    "one part": [text_part(_TEXT) | {"hidden": _HIDDEN}],
    "several parts": [text_part(_MORE_TEXT), text_part(_TEXT) | {"hidden": _HIDDEN}],
}
_ARGUMENTS = {"city": _TEXT}
_ARGUMENTS_TEXT = json.dumps(_ARGUMENTS, separators=(",", ":"))
_CALL_ID = "abcDEF123"  # Mistral's templates insist on nine letters and digits.
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "weather", "description": "A", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_BLANKS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_DAY = date(2025, 1, 1)


class _CallForms(NamedTuple):
    takes_text: bool  # Arguments that are JSON text come out right without being parsed.
    takes_mapping: bool
    # The content of a turn that has only calls, if it came as null, and if it came as "".
    for_null: Message
    for_empty: Message


class TemplateForms:
    """Any thread may use it."""

    def __init__(self, program: TemplateProgram) -> None:
        self._program = program
        self._takes = functools.cache(self._try_content)
        self._mistaken_for = functools.cache(self._try_role)
        self._needs = functools.cache(self._try_without)
        self._writes_both = functools.cache(self._try_opening)

    def merge_instructions(self, messages: list[Message]) -> list[Message]:
        """Join the opening system and developer messages, if the template has room for only one."""
        opening = list(itertools.takewhile(_is_plain_instruction, messages))
        roles = [message["role"] for message in opening]
        pairs = itertools.pairwise(roles)
        if "developer" not in roles or all(self._writes_both(*pair) for pair in pairs):
            return messages
        texts = [as_text(message["content"]) for message in opening]
        merged = {"role": roles[0], "content": "\n\n".join(filter(None, texts))}
        return [merged, *messages[len(opening) :]]

    def adapt(self, message: Message, is_first: bool, copier: PlainCopier, warn: Warn) -> Message:
        """`message` is from `read_message`. `copier` counts what is parsed against the limits."""
        message = dict(message)
        role = self._role_for(message["role"], is_first)
        message["role"] = role
        if other := self._mistaken_for(self._sample_role(role), is_first):
            warn(f"writes the role {role[:100]!r} as it writes {other!r}")
        self._replace_unread_fields(message)

        calls = message.get("tool_calls")
        if isinstance(calls, list | tuple):
            message["tool_calls"] = [self._adapt_call(call, copier, warn) for call in calls]
        if calls and not message.get("content"):
            was_null = message.pop("content", None) is None
            return message | (self._calls.for_null if was_null else self._calls.for_empty)
        message["content"] = self._adapt_content(message.get("content", ""), role, is_first)
        return message

    @functools.cached_property
    def writes_tools(self) -> bool:
        with suppress(TemplateFailedError):
            return "weather" in self._offer(_FUNCTION)
        return "tools" in self._program.variables

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's API lets a function do without fields that some templates cannot."""
        function = tool["function"]
        missing = {
            name: blank
            for name, blank in _BLANKS.items()
            if function.get(name) is None and self._needs(name, name in function)
        }
        return tool | {"function": function | missing}

    def _try_without(self, name: str, is_null: bool) -> bool:
        """Whether the template fails for want of this field of a function."""

        def takes(function: dict[str, Any]) -> bool:
            with suppress(TemplateFailedError):
                return bool(self._offer(function))
            return False

        others = {key: value for key, value in _FUNCTION.items() if key != name}
        return takes(_FUNCTION) and not takes(others | ({name: None} if is_null else {}))

    @property
    def writes_calls(self) -> bool:
        return self._calls.takes_text or self._calls.takes_mapping

    @property
    def writes_results(self) -> bool:
        """Many templates write any role as it stands, though their model never saw this one."""
        is_known = self.writes_calls or "tool" in self._program.words
        return is_known and self._writes("tool", is_first=False)

    @property
    def writes_system(self) -> bool:
        return self._writes("system", is_first=True)

    def _role_for(self, role: str, is_first: bool) -> str:
        if role == "developer":
            # Many templates write any role as it stands, though their model never saw this one.
            is_known = role in self._program.words and self._writes(role, is_first)
            return role if is_known else "system"
        if role == "function" and not self._writes(role, is_first):
            return "tool" if self._writes("tool", is_first) else role
        return role

    def _replace_unread_fields(self, message: Message) -> None:
        """Say the same with the fields that templates do read."""
        words = self._program.words
        has_old_call = message.get("function_call") and "tool_calls" not in message
        if has_old_call and "function_call" not in words:
            message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
        is_only_refusal = isinstance(message.get("refusal"), str) and not message.get("content")
        if is_only_refusal and "refusal" not in words:
            message["content"] = message.pop("refusal")

    def _adapt_content(self, content: Any, role: str, is_first: bool) -> Any:
        role = self._sample_role(role)
        if isinstance(content, list):
            if self._takes("several parts", role, is_first):
                return content
            content = as_text(content)
        if not self._takes("text", role, is_first) and self._takes("one part", role, is_first):
            return [text_part(content)]
        return content

    def _adapt_call(self, call: Any, copier: PlainCopier, warn: Warn) -> Any:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}, **others}:
                if "custom" not in self._program.words:
                    as_function = {"name": name, "arguments": {"input": text}}
                    call = {**others, "type": "function", "function": as_function}
        given = function_of(call)
        if given is None:
            return call
        # OpenAI's client adds `parsed_arguments`, and some templates print every key.
        function = {key: value for key, value in given.items() if key != "parsed_arguments"}
        if "arguments" in function:
            function["arguments"] = self._adapt_arguments(function["arguments"], copier, warn)
        return function if given is call else {**call, "function": function}

    def _adapt_arguments(self, arguments: Any, copier: PlainCopier, warn: Warn) -> Any:
        forms = self._calls
        if isinstance(arguments, dict) and forms.takes_text and not forms.takes_mapping:
            return json.dumps(arguments, ensure_ascii=False, skipkeys=True)
        if arguments is None:
            return {} if forms.takes_mapping else "{}"
        if not isinstance(arguments, str) or forms.takes_text or not forms.takes_mapping:
            return arguments
        copier.count_values(sum(map(arguments.count, ",[{")))
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
                return parsed
        # A model wrote them, and refusing them would end the conversation for good.
        warn("expects a JSON object as a tool call's arguments, and was given other text")
        return arguments

    def _sample_role(self, role: str) -> str:
        """All the roles that a template does not name fare alike, and so share their samples."""
        is_named = role in ROLES or role == "function" or role in self._program.words
        return role if is_named else "other"

    def _writes(self, role: str, is_first: bool) -> bool:
        return self._takes("text", role, is_first) or self._takes("one part", role, is_first)

    def _try_content(self, form: _ContentForm, role: str, is_first: bool) -> bool:
        text = self._write(self._sample(role, _CONTENTS[form], is_first))
        is_whole = _TEXT in text and (form != "several parts" or _MORE_TEXT in text)
        return is_whole and _HIDDEN not in text

    def _try_opening(self, first_role: str, second_role: str) -> bool:
        def instruction(given_role: str, text: str, is_first: bool) -> Message:
            role = self._role_for(given_role, is_first)
            return {"role": role, "content": self._adapt_content(text, role, is_first)}

        first = instruction(first_role, _TEXT, is_first=True)
        second = instruction(second_role, _MORE_TEXT, is_first=False)
        text = self._write([first, second, self._turn("user", is_first=False)])
        return _TEXT in text and _MORE_TEXT in text

    def _try_role(self, role: str, is_first: bool) -> str | None:
        """The role that this one passes for, as it does where a template ends in a bare `else`."""
        if role in ("user", "assistant"):
            return None
        *earlier, message, last = self._sample(role, _TEXT, is_first)
        message["content"] = self._adapt_content(_TEXT, role, is_first)
        text = self._write([*earlier, message, last])
        for other in ("user", "assistant"):
            if _TEXT in text and text == self._write([*earlier, message | {"role": other}, last]):
                return other
        return None

    @functools.cached_property
    def _calls(self) -> _CallForms:
        def write(content: Message, arguments: object) -> str:
            return self._write([self._turn("user", is_first=True), _call(content, arguments)])

        def write_both(content: Message) -> str:
            return write(content, _ARGUMENTS) + write(content, _ARGUMENTS_TEXT)

        empty: Message = {"content": self._adapt_content("", "assistant", is_first=False)}
        absent: Message = {}
        null: Message = {"content": None}
        working = [content for content in (empty, absent, null) if _TEXT in write_both(content)]
        for_empty = working[0] if working else empty
        # transformers leaves a null content out. Where that changes nothing, "" is safer.
        leave_out = absent in working and write_both(absent) != write_both(for_empty)
        from_text = write(for_empty, _ARGUMENTS_TEXT)
        from_mapping = write(for_empty, _ARGUMENTS)
        # Some write a mapping in a syntax of their own, which is the one that the model knows.
        as_json = "".join(from_mapping.replace("'", '"').split())
        has_own_syntax = _TEXT in from_mapping and _ARGUMENTS_TEXT not in as_json
        return _CallForms(
            takes_text=_ARGUMENTS_TEXT in from_text and not has_own_syntax,
            takes_mapping=_TEXT in from_mapping,
            for_null=absent if leave_out else for_empty,
            for_empty=for_empty,
        )

    def _sample(self, role: str, content: object, is_first: bool) -> list[Message]:
        """A short conversation with such a message in its usual place."""
        message = {"role": role, "content": content}
        if role == "user" and is_first:
            return [message]  # The other samples' turns take their form from this one.
        user = self._turn("user", is_first=True)
        if is_first:
            return [message, user]
        if role == "assistant":
            return [user, message, user]
        assistant = self._turn("assistant", is_first=False)
        if role in ("tool", "function"):
            call = _call(self._calls.for_null, {} if self._calls.takes_mapping else "{}")
            return [user, call, message | {"name": "weather", "tool_call_id": _CALL_ID}, assistant]
        return [user, assistant, message, assistant if role == "user" else user]

    def _offer(self, function: dict[str, Any]) -> str:
        """The prompt of a chat that offers this one tool. Raises TemplateFailedError."""
        tools = [{"type": "function", "function": function}]
        variables = {"tools": tools, "add_generation_prompt": True}
        return self._program.run([self._turn("user", is_first=True)], variables, _DAY)

    def _turn(self, role: str, is_first: bool) -> Message:
        return {"role": role, "content": self._adapt_content("Hello", role, is_first)}

    def _write(self, messages: list[Message]) -> str:
        """Empty if the template refuses them. One that is made for tools may insist on some."""
        for tools in (None, _TOOLS):
            with suppress(TemplateFailedError):
                variables = {"tools": tools, "add_generation_prompt": True}
                return self._program.run(messages, variables, _DAY)
        return ""


def _is_plain_instruction(message: Message) -> bool:
    """Any other field, such as a name, would be lost in a merge."""
    return message["role"] in ("system", "developer") and message.keys() == {"role", "content"}


def _call(content: Message, arguments: object) -> Message:
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", **content, "tool_calls": calls}
