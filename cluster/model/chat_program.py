"""Run a chat template as transformers does, but with no clock, no randomness and a bounded cost.

`apply_chat_template` offers no way to set a template's clock, or to stop one that runs too long.
So the template runs in a sandbox of ours, which has the filters and functions of transformers'.
"""

import itertools
import re
import threading
import time
from collections.abc import Mapping
from datetime import date
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model.chat_dates import format_date
from samplepool.cluster.model.chat_limits import MAX_RENDER_SECONDS, MAX_RENDERED_CHARACTERS
from samplepool.cluster.model.chat_messages import REASONING_FIELDS, Message
from samplepool.sampling.errors import InvalidParameterError

_OPERATIONS_PER_CHECK = 256
_LONG_RUN_SECONDS = 0.005
_TOO_MUCH_TEXT = f"the chat template writes over {MAX_RENDERED_CHARACTERS} characters"
# It marks the end of the text to continue. Its space shows whether the template trims that text.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")


class TemplateFailedError(Exception):
    """The template does not compile, or it raised an error on these messages."""


class TemplateProgram:
    """One compiled template. Any thread may run it. Raises TemplateFailedError."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._special_tokens = special_tokens
        self._sandbox = _sandbox()
        try:
            tree = self._sandbox.parse(source)
            self._template = self._sandbox.from_string(source)
        except Exception as error:
            raise TemplateFailedError(str(error)) from None
        self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        # Every role and field that it names, as in `message.name` or `role == "tool"`.
        self.words = {node.attr for node in tree.find_all(nodes.Getattr)}
        self.words |= {str(node.value) for node in tree.find_all(nodes.Const)}
        filters = {node.name for node in tree.find_all(nodes.Filter)}
        self.asks_for_randomness = "random" in filters or "lipsum" in self.variables

    def run(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        day: date,
        continued_field: str | None = None,
    ) -> str:
        """With `continued_field`, the text ends where that field of the last message does.

        Raises InvalidParameterError for a run that is over a limit.
        """
        if continued_field is None:
            return self._run(messages, variables, day)
        last, final_text = _with_end_mark(messages, continued_field)
        text = self._run([*messages[:-1], last], variables, day)
        end = text.rfind(_END_MARK.strip())
        if end < 0 or final_text.strip() not in text:
            problem = f"continue_final_message is set, but it cuts the last {continued_field[:100]}"
            raise TemplateFailedError(problem)
        return text[:end] if text.startswith(_END_MARK, end) else text[:end].rstrip()

    def _run(self, messages: list[Message], variables: Mapping[str, Any], day: date) -> str:
        context = {
            "strftime_now": lambda format: format_date(day, format),
            "tools": None,
            "documents": None,
            **self._special_tokens,
            **variables,
            "messages": messages,
        }
        pieces = []
        characters = 0
        self._sandbox.start_timing()
        try:
            for piece in self._template.generate(context):
                characters += len(piece)
                if characters > MAX_RENDERED_CHARACTERS:
                    raise PromptTooLongError("messages", _TOO_MUCH_TEXT)
                pieces.append(piece)
        except InvalidParameterError:
            raise
        except Exception as error:  # A template is a program, and these are its inputs.
            raise TemplateFailedError(str(error)) from None
        text = "".join(pieces)
        # A template that prints a method or a generator prints its address, which varies by run.
        if _ADDRESS.search(text) and not _ADDRESS.search(repr((messages, variables))):
            return _ADDRESS.sub("", text)
        return text


def _with_end_mark(messages: list[Message], field: str) -> tuple[Message, str]:
    """The last message with a mark after the text to continue, and that text."""
    message = messages[-1] if messages else {}
    match message.get(field):
        case str(text):
            names = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
            marked = {name: text + _END_MARK for name in names if message.get(name) == text}
            return message | marked, text
        case [*earlier, {"text": str(text)} as part]:
            return message | {field: [*earlier, {**part, "text": text + _END_MARK}]}, text
    problem = f"continue_final_message is set, but the last message has no {field[:100]!r}"
    raise TemplateFailedError(problem)


class _TimedSandbox(ImmutableSandboxedEnvironment):
    """A template's lookups and calls all pass through its sandbox, which checks the time there."""

    intercepted_binops = frozenset(["*"])

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._operations = itertools.count()
        self._thread = threading.local()

    def start_timing(self) -> None:
        self._thread.started = time.thread_time()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_operation()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_operation()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._count_operation()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """With `"-" * width`, a request's variable could ask for any amount of memory."""
        for items, times in ((left, right), (right, left)):
            repeats = isinstance(items, str | list | tuple) and isinstance(times, int)
            if repeats and len(items) * times > MAX_RENDERED_CHARACTERS:
                raise PromptTooLongError("messages", _TOO_MUCH_TEXT)
        return super().call_binop(context, operator, left, right)

    def _count_operation(self) -> None:
        if next(self._operations) % _OPERATIONS_PER_CHECK:
            return
        started = vars(self._thread).get("started")
        if started is None:  # Jinja is folding constants as it compiles.
            return
        seconds = time.thread_time() - started
        if seconds > MAX_RENDER_SECONDS:
            problem = f"the chat template takes over {MAX_RENDER_SECONDS} s to write them"
            raise InvalidParameterError("messages", problem)
        if seconds > _LONG_RUN_SECONDS:
            time.sleep(0)  # Let go of the GIL, so that other requests keep their pace.


def _sandbox() -> _TimedSandbox:
    # The name is private, but vLLM relies on it too. transformers is slow to import.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    theirs = _compile_jinja_template("").environment
    sandbox = _TimedSandbox(
        trim_blocks=theirs.trim_blocks,
        lstrip_blocks=theirs.lstrip_blocks,
        extensions=[type(extension) for extension in theirs.extensions.values()],
    )
    sandbox.filters.update(theirs.filters, random=theirs.filters["first"])
    sandbox.globals.update(theirs.globals, lipsum=lambda *_, **__: "Lorem ipsum dolor sit amet.")
    return sandbox
