"""Read JSON requests that follow one another: one on each line, or each over several lines.

Brackets show where a request ends. A parser could not go on after a broken one.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from samplepool.cluster.jobs.inputs import entries
from samplepool.cluster.jobs.inputs.entries import MAX_LINE_CHARACTERS, InputEntry
from samplepool.cluster.jobs.inputs.formats import REQUEST, decoration
from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.sampling.errors import InvalidParameterError

# Up to the next bracket outside a string. No string of JSON goes on past the end of its line.
_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?+)*+([\[\]{}])')
_OBJECT_START = re.compile(r"\s*\{")
_SEPARATORS = " \t\n,\ufeff"


class _Piece(NamedTuple):
    first_line: int
    last_line: int
    content: str | InvalidParameterError


def json_lines(file: IO[str], reading: Reading) -> Iterator[InputEntry]:
    """A request counts as one line, so its number and seed do not depend on how it is printed."""
    lines = entries.numbered_lines(file)
    pieces = _each_alone(lines, reading) if reading.version < 2 else _pieces(lines, reading)
    number = 0
    previous_line = 0
    for first_line, last_line, content in pieces:
        number += max(first_line - previous_line, 1)  # Two may share a line, as in `}{`.
        previous_line = last_line
        kind = decoration(content) if isinstance(content, str) else None
        if not (kind and reading.skip(first_line, str(content), kind)):
            yield InputEntry(number, f"line {first_line}", content)


def _each_alone(lines: Iterable[tuple[int, str]], reading: Reading) -> Iterator[_Piece]:
    for number, text in lines:
        yield _Piece(number, number, _on_one_line(text, reading) or text)


def _pieces(lines: Iterator[tuple[int, str]], reading: Reading) -> Iterator[_Piece]:
    request: _OpenRequest | None = None  # One that has begun and not ended.
    for number, text in lines:
        if request and request.is_cut_off_by(text):
            yield from request.pieces(reading)
            request = None
        if request:
            text = request.add(number, text)
            if not request.is_closed:
                continue
            yield from request.pieces(reading, rest=text)
            was_whole = request.is_whole
            request = None
            text = text.lstrip(_SEPARATORS)
            if not (was_whole and text):
                continue
        if content := _on_one_line(text, reading):
            yield _Piece(number, number, content)
        else:
            request = _OpenRequest(number, text)
    if request:
        yield from request.pieces(reading)


def _end_of_object(line: str, brackets: bytearray) -> int | None:
    """Where the last of the open `brackets` closes. They are updated along the way."""
    position = 0
    while match := _NEXT_BRACKET.match(line, position):
        position = match.end()
        if match[1] in "[{":
            brackets.append(ord(match[1]))
        else:
            brackets.pop()
            if not brackets:
                return position
    return None


def _on_one_line(line: str, reading: Reading) -> str | InvalidParameterError | None:
    """The line's request or its mistake, or None if it leaves an object open."""
    if len(line) > MAX_LINE_CHARACTERS:
        return entries.too_long()
    if not _OBJECT_START.match(line):
        return line
    end = _end_of_object(line, bytearray())
    if end is None:
        return None
    rest = line[end:].strip()
    if rest == "," and reading.use_version(2):  # It was copied out of an array.
        return line[:end]
    if rest.lstrip(_SEPARATORS).startswith("{"):
        return entries.bad_entry(f"is not one JSON object: a second follows column {end}")
    return entries.slip_in_json(line) or line


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class _OpenRequest:
    """A line that leaves a bracket open, and those after it. It may be just a broken line."""

    def __init__(self, number: int, line: str) -> None:
        self.is_whole = False  # Whether `pieces` has taken its lines for one request.
        self._first_line = number
        self._last_line = number - 1
        self._indent = _indent(line)
        self._starts_with_lone_brace = line.strip() == "{"
        self._is_indented = False
        self._holds_request = False  # Whether one of its lines could be a request by itself.
        self._brackets = bytearray()
        self._last_character = ""
        self._size = 0
        self._text = io.StringIO()
        self.add(number, line)

    @property
    def is_closed(self) -> bool:
        return not self._brackets

    def is_cut_off_by(self, line: str) -> bool:
        """Whether the line cannot be part of it."""
        if len(line) > MAX_LINE_CHARACTERS and not self._starts_with_lone_brace:
            return True
        is_too_long = self._size + len(line) > MAX_LINE_CHARACTERS
        if is_too_long and (self._holds_request or _is_request(line)):
            return True  # Past the limit no text is kept, and requests would be lost with it.
        if len(self._brackets) > MAX_LINE_CHARACTERS:
            return True
        if _indent(line) > self._indent or not _OBJECT_START.match(line):
            return False
        if self._is_indented:
            return True
        is_in_list = self._brackets.endswith(b"[")
        return self._last_character not in ("[," if is_in_list else ":")

    def add(self, number: int, line: str) -> str:
        """Returns what follows the request's end on this line."""
        end = _end_of_object(line, self._brackets) or len(line)
        text = "\n" * (number - self._last_line - 1) + line[:end]
        self._size += len(text)
        if self._size <= MAX_LINE_CHARACTERS:
            self._text.write(text)
        self._last_line = number
        self._last_character = line.rstrip()[-1:]
        self._is_indented |= _indent(line) > self._indent
        self._holds_request |= _is_request(line)
        return line[end:]

    def pieces(self, reading: Reading, rest: str = "") -> Iterator[_Piece]:
        """One request, or else each line alone, with `rest` at the end of the last."""
        content = self._as_one_request()
        if content is not None and self._last_line > self._first_line:
            self.is_whole = reading.use_version(2)
            yield _Piece(self._first_line, self._last_line, content)
            return
        self._text.write(rest)
        self._text.seek(0)
        lines = enumerate(self._text, self._first_line)
        yield from _each_alone(((number, line) for number, line in lines if line.strip()), reading)

    def _as_one_request(self) -> str | InvalidParameterError | None:
        if self._size > MAX_LINE_CHARACTERS:
            return entries.too_long()
        text = self._text.getvalue()
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            if self._holds_request or not self._starts_with_lone_brace:
                return None
            line = min(self._first_line + error.lineno - 1, self._last_line)
            problem = f"is not one JSON object: {error.msg} in line {line}"
            return entries.slip_in_json(text) or entries.bad_entry(problem)
        except (ValueError, RecursionError):
            return None
        return text


def _is_request(line: str) -> bool:
    is_object = _OBJECT_START.match(line) and _end_of_object(line, bytearray())
    return bool(is_object and REQUEST.match(line))
