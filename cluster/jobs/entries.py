"""Every kind of input file is read as entries: its lines, table rows or array items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from samplepool.sampling.errors import InvalidParameterError

MAX_LINE_CHARACTERS = 16 << 20
UNDECODABLE = "\udcff"  # Stands for bytes that are not in the file's encoding.


@dataclass(frozen=True)
class InputEntry:
    """One request. How entries are numbered must not change: default ids and seeds come from it."""

    number: int
    place: str  # Where a person finds it, such as "line 3".
    content: str | dict[str, Any] | InvalidParameterError  # JSON, fields, or why it has neither.


def bad_entry(problem: str) -> InvalidParameterError:
    """An error in an entry as a whole. lines.py leaves this field's name out of the message."""
    return InvalidParameterError("line", problem)


def too_long() -> InvalidParameterError:
    return bad_entry(f"is over {MAX_LINE_CHARACTERS} characters")


def not_text(text: str) -> InvalidParameterError | None:
    """Signs of a wrong encoding. It would break JSON's syntax, but plain text has none."""
    if UNDECODABLE in text or "\0" in text:
        return bad_entry("has bytes that are not text in the file's encoding; set --input-encoding")
    return None


def cut_lines(file: IO[str]) -> Iterator[str]:
    """The file's lines. One that is too long is cut just past the limit, to spare memory."""
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE_CHARACTERS)
        yield text


def numbered_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered as an editor would."""
    for number, text in enumerate(cut_lines(file), 1):
        if len(text) <= MAX_LINE_CHARACTERS:
            text = text.removeprefix("\ufeff")  # Joined files have byte order marks inside.
        if text.strip() or len(text) > MAX_LINE_CHARACTERS:
            yield number, text
