"""Divide a choice's text into reasoning, an answer and tool calls, as it arrives.

Nothing is given out that might have to be taken back, so a stream joins to the whole answer. A call
is given out once it has parsed, and one that does not parse is text. This runs under the engine's
lock, so the work for a token does not grow with the text.
"""

import base64
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import regex

from samplepool.cluster.answers.call_formats import CallFormat, ParsedCall, Quotes
from samplepool.cluster.answers.formats import AnswerFormats
from samplepool.cluster.outputs import FunctionCall, ToolCall
from samplepool.sampling.grammar.answer_format import AnswerFormat

_LINE_BREAKS = "\r\n"
_LONGEST_MARKER = 128  # Within a call, this much of the text is searched again with the next token.

_compiled = functools.cache(lambda pattern: regex.compile(pattern, regex.DOTALL))


class AnswerDelta(NamedTuple):
    reasoning: str | None
    text: str
    tool_calls: list[ToolCall]


class _Trimmed:
    """Text whose last `spaces` wait to see whether more text follows them."""

    def __init__(self, spaces: str) -> None:
        self.is_empty = True
        self._spaces = spaces
        self._ready: list[str] = []
        self._waiting: list[str] = []

    def add(self, text: str) -> None:
        if kept := text.rstrip(self._spaces):
            self.keep_spaces()
            self._ready.append(kept)
            self.is_empty = False
        self._waiting.append(text[len(kept) :])

    def keep_spaces(self) -> None:
        self._ready += self._waiting
        self._waiting = []

    def drop_spaces(self) -> None:
        self._waiting = []

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready = []
        return text


class AnswerReader:
    """`identity` is the same for any run of one choice of one request, and differs for others."""

    def __init__(self, formats: AnswerFormats, asked: AnswerFormat, identity: bytes) -> None:
        self.call_count = 0
        self.has_one_call_too_many = False  # The output ends here, without that call.
        self.reasoning_tokens = 0 if asked.reasoning else None
        self._asked = asked
        self._identity = identity
        self._calls = formats.calls if asked.tools else None
        self._reasoning = formats.reasoning if asked.reasoning else None
        self._special_markers = tuple(
            marker for marker, token in formats.added_tokens.items() if token in formats.special_ids
        )
        self._unread = ""
        self._thoughts = _Trimmed(_LINE_BREAKS)
        self._text = _Trimmed(" \t\r\n" if self._calls else "")
        self._new_calls: list[ToolCall] = []
        self._follows_call = False  # No text has come since the last call.
        self._has_reasoned = False
        self._uncounted_tokens = 0  # They may yet turn out to close the reasoning.
        self._first_breaks: list[str] = []  # They are text, unless reasoning follows them.
        self._call_parts: list[str] = []
        self._is_in_string = False
        # The state: it reads what it can, and says whether the next state may read more.
        self._read: Callable[[], bool] = self._read_text
        if self._reasoning and asked.reasoning == "before":
            self._read = self._read_start
        elif self._reasoning and asked.reasoning == "inside":
            self._read = self._read_reasoning

    @property
    def is_in_call(self) -> bool:
        return self._read == self._read_call

    def add(self, text: str, tokens: int = 1) -> None:
        """`text` is what that many tokens have added."""
        if self.has_one_call_too_many:
            return
        was_reasoning = self._read == self._read_reasoning
        self._unread += text
        length = len(self._unread)
        while self._unread and not self.has_one_call_too_many and self._read():
            pass
        is_reasoning = was_reasoning and self._read == self._read_reasoning
        self._uncounted_tokens = self._uncounted_tokens + tokens if is_reasoning else 0
        if is_reasoning and not 0 < len(self._unread) == length:
            self.reasoning_tokens = (self.reasoning_tokens or 0) + self._uncounted_tokens
            self._uncounted_tokens = 0

    def finish(self) -> None:
        rest = "" if self.has_one_call_too_many else self._unread
        self._unread = ""
        self._add_first_breaks()
        if self.is_in_call:
            self._call_parts.append(rest)
            self._end_call()
        elif rest.startswith(self._special_markers):
            pass  # Markup that was cut short.
        elif self._read == self._read_reasoning:
            self._add_reasoning(rest)
        else:
            self._add_text(rest)
        if not self.has_one_call_too_many:
            self._text.keep_spaces()

    def take(self) -> AnswerDelta:
        """What is new since the last call."""
        reasoning = self._thoughts.take() if self._asked.include_reasoning else ""
        calls = self._new_calls
        self._new_calls = []
        return AnswerDelta(reasoning or None, self._text.take(), calls)

    def _consume(self, length: int) -> str:
        text = self._unread[:length]
        self._unread = self._unread[length:]
        return text

    def _read_start(self) -> bool:
        """Reasoning counts only here, at the start or just after other reasoning."""
        assert self._reasoning
        opening = self._reasoning.opening
        breaks = self._consume(len(self._unread) - len(self._unread.lstrip(_LINE_BREAKS)))
        if not self._has_reasoned:
            self._first_breaks.append(breaks)
        if self._unread.startswith(opening):
            self._consume(len(opening))
            self._first_breaks = []
            self._read = self._read_reasoning
        elif opening.startswith(self._unread):
            return False
        else:
            self._add_first_breaks()
            self._read = self._read_text
        return True

    def _add_first_breaks(self) -> None:
        self._add_text("".join(self._first_breaks))
        self._first_breaks = []

    def _read_reasoning(self) -> bool:
        assert self._reasoning
        self._has_reasoned = True
        match = _compiled(regex.escape(self._reasoning.closing)).search(self._unread, partial=True)
        self._add_reasoning(self._consume(match.start() if match else len(self._unread)))
        if not match or match.partial:
            return False
        self._consume(len(match[0]))
        self._read = self._read_start
        return True

    def _add_reasoning(self, text: str) -> None:
        self._thoughts.add(text.lstrip(_LINE_BREAKS) if self._thoughts.is_empty else text)

    def _read_text(self) -> bool:
        markup = [self._reasoning.markup] if self._reasoning else []
        if self._calls and self._follows_call:
            markup.append(self._calls.after_calls)
        opener = self._find_opener()
        others = [_compiled(one).search(self._unread, partial=True) for one in markup if one]
        matches = [match for match in (opener, *others) if match]
        # Of two at one place, one that is still growing decides, so that chunks make no difference.
        first = min(matches, key=lambda match: (match.start(), not match.partial), default=None)
        self._add_text(self._consume(first.start() if first else len(self._unread)))
        if not first or first.partial or not first[0]:
            return False
        matched = self._consume(len(first[0]))
        if first is opener:
            is_parallel = self._asked.parallel_tool_calls
            self.has_one_call_too_many = bool(self.call_count) and not is_parallel
            self._call_parts = [matched]
            self._is_in_string = False
            self._read = self._read_text if self.has_one_call_too_many else self._read_call
        return True

    def _find_opener(self) -> Any:
        if self._calls is None:
            return None
        opener = _compiled(self._calls.opener)
        if not self._calls.opens_answer:
            return opener.search(self._unread, partial=True)
        start = len(self._unread) - len(self._unread.lstrip())
        return opener.match(self._unread, start, partial=True) if self._text.is_empty else None

    def _add_text(self, text: str) -> None:
        if self._follows_call:
            text = text.lstrip()
            self._follows_call = not text
            if text and not self._text.is_empty:
                text = f"\n{text}"  # It would otherwise run into the text before the calls.
        self._text.add(text)

    def _read_call(self) -> bool:
        assert self._calls
        pattern = _within_call(self._calls.closer, self._calls.quotes, self._is_in_string)
        match = pattern.search(self._unread)
        if not match:
            self._call_parts.append(self._consume(max(len(self._unread) - _LONGEST_MARKER, 0)))
            return False
        self._call_parts.append(self._consume(match.end()))
        if match["quote"] is not None:
            self._is_in_string = not self._is_in_string
        elif not self._is_in_string:
            self._end_call()
        return True

    def _end_call(self) -> None:
        assert self._calls
        text = "".join(self._call_parts)
        self._read = self._read_text
        try:
            calls = self._calls.parse(text, {t.name: t.parameters for t in self._asked.tools})
        except (ValueError, RecursionError):
            calls = []
        if not calls:
            self._add_text(text)
            return
        self._text.drop_spaces()
        self._follows_call = True
        for call in calls if self._asked.parallel_tool_calls else calls[:1]:
            call_id = _call_id(self._identity, self.call_count, call, self._calls)
            self._new_calls.append(ToolCall(self.call_count, call_id, FunctionCall(*call)))
            self.call_count += 1


@functools.cache
def _within_call(closer: str | None, quotes: Quotes | None, is_in_string: bool) -> Any:
    """A pattern for what may come next. Its group `quote` opens or closes a string."""
    if closer is None:
        return _compiled("(?P<quote>(?!))")
    if quotes and is_in_string:
        return _compiled(f"(?P<quote>{quotes.closing})|{quotes.escape}")
    return _compiled(f"(?P<quote>{quotes.opening if quotes else '(?!)'})|{closer}")


def _call_id(identity: bytes, index: int, call: ParsedCall, form: CallFormat) -> str:
    """A stored format: the next prompt may hold the id, so a replay depends on it."""
    digest = hashlib.sha256(b"%b %d %b" % (identity, index, call.name.encode())).digest()
    letters = base64.b32encode(digest).decode().lower()
    return letters[:9] if form.has_short_ids else f"call_{letters[:24]}"
