"""A conversation as text, by way of the model's chat template. docs/chats.md has the rules."""

import datetime
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from samplepool.cluster.answers import prompting
from samplepool.cluster.answers.call_formats import CallFormat
from samplepool.cluster.config import iso_date
from samplepool.cluster.model import chat_dates, chat_losses
from samplepool.cluster.model.chat_forms import TemplateForms
from samplepool.cluster.model.chat_limits import MAX_MESSAGES, MAX_VARIABLES, PlainCopier
from samplepool.cluster.model.chat_messages import Message, StandIn, Warn, read_message
from samplepool.cluster.model.chat_program import TemplateFailedError, TemplateProgram
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

Conversation = Sequence[Mapping[str, Any] | BaseModel]

_VARIABLES = "chat_template_kwargs"
# Arguments of transformers' apply_chat_template, which are not variables. One is a program.
_RESERVED = {"chat_template", "conversation", "messages", "tokenize"}
_UNSUPPORTED = {"return_assistant_tokens_mask", "sanitize_control_tokens"}
_FOR_TOKENIZING = {
    "max_length",
    "padding",
    "return_dict",
    "return_tensors",
    "tokenizer_kwargs",
    "truncation",
}
_WARNINGS_PER_CHAT = 16
_WARNINGS_REMEMBERED = 1024


class ChatTemplate:
    """The template of one of transformers' tokenizers. Any thread may use it.

    `date` is the pool's `chat_date`.
    """

    def __init__(self, pretrained: Any, date: str | None) -> None:
        self.pretrained = pretrained
        self.date = date
        self._compiled = functools.cache(self._compile)
        self._log_once = functools.lru_cache(_WARNINGS_REMEMBERED)(_log)

    @property
    def reads_date(self) -> bool:
        templates = self.pretrained.chat_template or ""
        sources = templates.values() if isinstance(templates, dict) else [templates]
        return any("strftime_now" in source for source in sources)

    def variables_read(self, variables: Mapping[str, Any]) -> set[str]:
        """The names that are read by the template which a chat with these `variables` would use."""
        program, _ = self._compiled(self._source(variables))
        return program.variables

    def render(
        self,
        messages: Conversation,
        variables: Mapping[str, Any],
        date: str | None = None,
        calls: CallFormat | None = None,
        may_call: bool = False,
    ) -> str:
        """A conversation as the model's chat template writes it.

        The template sees the variable `chat_date`, or else `date`, the pool's date, or today's.
        With `calls`, the calls and results that it has no place for are written as text, and so
        are the tools if the model `may_call` them.
        Raises InvalidParameterError if the template refuses the chat or drops one of its messages.
        Anything else that does not reach the prompt is named in the log, the first time.
        """
        check_sizes(messages, variables)
        warnings: list[str] = []
        date = date or self.date
        prompt = self._render(messages, variables, date, calls, may_call, warnings.append)
        for warning in list(dict.fromkeys(warnings))[:_WARNINGS_PER_CHAT]:
            self._log_once(warning)
        return prompt

    def _render(
        self,
        given: Conversation,
        given_variables: Mapping[str, Any],
        date: str | None,
        calls: CallFormat | None,
        may_call: bool,
        warn: Warn,
    ) -> str:
        stand_in = functools.partial(_stand_in, warn)
        copier = PlainCopier("messages", stand_in)
        read = [read_message(message) for message in copier.copy(given)]
        variables = PlainCopier(_VARIABLES, stand_in).copy(with_plain_options(given_variables))
        program, forms = self._compiled(self._source(variables))

        day = datetime.date.fromisoformat(variables.get("chat_date") or date or chat_dates.today())
        if "add_generation_prompt" not in program.variables and _wants_no_new_turn(variables):
            warn("never reads add_generation_prompt")
        continued_field = _take_switches(variables)
        _remove_arguments(variables, warn)
        if variables.get("tools"):
            variables["tools"] = [_adapted(tool, forms) for tool in variables["tools"]]
        if calls and calls.syntax:
            read = _with_history_as_text(read, forms, calls)
            if may_call and not forms.writes_tools:
                tools = variables.pop("tools")
                read = prompting.with_tools_described(read, tools, calls, forms.writes_system)
        messages = [
            forms.adapt(message, is_first=index == 0, copier=copier, warn=warn)
            for index, message in enumerate(forms.merge_instructions(read))
        ]
        write = functools.partial(
            program.run, variables=variables, day=day, continued_field=continued_field
        )
        merged_away = len(read) - len(messages)
        roles = {index: read[index]["role"] for index in [0, *range(1 + merged_away, len(read))]}
        try:
            prompt = write(messages)
        except TemplateFailedError as error:
            raise _failure(error, _renamed(roles, messages)) from None
        chat_losses.check_written(messages, roles, prompt, write, warn)
        _warn_of_unread(program, read, messages, variables, warn)
        return prompt

    def _source(self, variables: Mapping[str, Any]) -> str:
        """A model may have several templates, by name. They are chosen as in transformers."""
        templates = self.pretrained.chat_template
        if not templates:
            raise InvalidParameterError("messages", "this model has no chat template")
        if not isinstance(templates, dict):
            return str(templates)
        has_tools = variables.get("tools") is not None
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates:
            names = chat_losses.listed(templates)
            problem = f"none of the model's chat templates ({names}) is named 'default'"
            raise InvalidParameterError("messages", problem)
        return str(templates[name])

    def _compile(self, source: str) -> tuple[TemplateProgram, TemplateForms]:
        try:
            program = TemplateProgram(source, self.pretrained.special_tokens_map)
        except TemplateFailedError as error:
            raise _failure(error) from None
        if program.asks_for_randomness:
            self._log_once("gets the first item from `random`, and a fixed text from `lipsum`")
        if getattr(self.pretrained, "sanitize_control_tokens", False):
            self._log_once("runs without the tokenizer's setting sanitize_control_tokens")
        return program, TemplateForms(program)


def check_sizes(messages: object, variables: object) -> None:
    """The checks that need no look at any message."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidParameterError("messages", "should be a list of at least one message")
    if len(messages) > MAX_MESSAGES:
        raise InvalidParameterError("messages", f"should have at most {MAX_MESSAGES} messages")
    if not isinstance(variables, Mapping) or any(name in variables for name in _RESERVED):
        problem = f"should be a mapping without {', '.join(sorted(_RESERVED))}"
        raise InvalidParameterError(_VARIABLES, problem)
    if len(variables) > MAX_VARIABLES:
        raise InvalidParameterError(_VARIABLES, f"should have at most {MAX_VARIABLES} items")
    if not all(isinstance(name, str) for name in variables):
        raise InvalidParameterError(_VARIABLES, "should have names as its keys")


def with_plain_options(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Two variables may hold objects: `chat_date` a date, and `tools` Python functions."""
    plain = dict(variables)
    if plain.get("chat_date") is not None:
        try:
            plain["chat_date"] = iso_date(plain["chat_date"])
        except ValueError as error:
            raise InvalidParameterError(_VARIABLES, f"chat_date {error}") from None
    if isinstance(plain.get("tools"), list | tuple):
        plain["tools"] = described_tools(plain["tools"], _VARIABLES)
    return plain


def described_tools(tools: Sequence[Any], field: str) -> list[Any]:
    """A Python function is described by its signature and docstring, as in transformers."""
    return [_schema(tool, field) if callable(tool) else tool for tool in tools]


def _schema(function: Any, field: str) -> Any:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its own errors derive from plain Exception.
        where = "" if field == "tools" else "tools: "
        raise InvalidParameterError(field, where + str(error)[:300]) from None


def _stand_in(warn: Warn, value: object) -> str:
    """What transformers shows a template in place of an object."""
    text = f"<{type(value).__name__}>"
    warn(f"sees {text!r} in place of a value that is not JSON data")
    return StandIn(text)


def _failure(error: TemplateFailedError, note: str = "") -> InvalidParameterError:
    return InvalidParameterError("messages", f"the chat template failed: {str(error)[:300]}{note}")


def _renamed(roles: Mapping[int, str], messages: list[Message]) -> str:
    """A template's complaint may be about a role that the client never wrote."""
    for role, message in zip(roles.values(), messages, strict=True):
        if role != message["role"]:
            return f" (it was given the role {role!r} as {message['role']!r})"
    return ""


def _wants_no_new_turn(variables: Mapping[str, Any]) -> bool:
    opens_turn = variables.get("add_generation_prompt", True)
    return not opens_turn and not variables.get("continue_final_message")


def _take_switches(variables: dict[str, Any]) -> str | None:
    """Settle how the prompt ends. Returns the field of the last message to continue, if any."""
    continued = variables.pop("continue_final_message", None)
    opens_turn = variables.setdefault("add_generation_prompt", not continued)
    if opens_turn not in (False, True, None):
        raise InvalidParameterError(_VARIABLES, "add_generation_prompt should be true or false")
    if not continued:
        return None
    if opens_turn:
        problem = "continue_final_message and add_generation_prompt cannot both be true"
        raise InvalidParameterError("messages", problem)
    return continued if isinstance(continued, str) else "content"


def _remove_arguments(variables: dict[str, Any], warn: Warn) -> None:
    """Take out what apply_chat_template keeps for itself, and check what it checks."""
    for name in sorted(_UNSUPPORTED & variables.keys()):
        if variables.pop(name):
            raise InvalidParameterError(_VARIABLES, f"{name} is not supported")
    for name in sorted(_FOR_TOKENIZING & variables.keys()):
        if variables.pop(name):
            warn(f"does not get {name!r} from {_VARIABLES}, and it has no effect on tokenizing")
    for name in ("tools", "documents"):
        items = variables.get(name) or []
        if not isinstance(items, list | tuple) or not all(isinstance(x, dict) for x in items):
            raise InvalidParameterError(_VARIABLES, f"{name} should be a list of objects")


def _adapted(tool: dict[str, Any], forms: TemplateForms) -> dict[str, Any]:
    return forms.adapt_tool(tool) if isinstance(tool.get("function"), dict) else tool


def _with_history_as_text(
    messages: list[Message], forms: TemplateForms, calls: CallFormat
) -> list[Message]:
    if not forms.writes_calls:
        messages = prompting.with_calls_as_text(messages, calls)
    if not forms.writes_results:
        messages = prompting.with_results_as_user(messages)
    return messages


def _warn_of_unread(
    program: TemplateProgram,
    read: list[Message],
    adapted: list[Message],
    variables: Mapping[str, Any],
    warn: Warn,
) -> None:
    fields = chat_losses.unread_fields(adapted, program.words)
    fields |= chat_losses.unread_part_fields(read, program.words)
    if fields:
        warn(f"never reads these fields of a message: {chat_losses.listed(fields)}")
    names = variables.keys() - program.variables - {"chat_date", "add_generation_prompt"}
    if names:
        warn(f"never reads these {_VARIABLES}: {chat_losses.listed(names)}")


def _log(warning: str) -> None:
    logger.warning("The chat template %s", warning)
