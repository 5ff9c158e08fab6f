"""Every kind of input file is read as entries: its lines, table rows or array items."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from samplepool.sampling.errors import InvalidParameterError

MAX_LINE_CHARACTERS = 16 << 20
UNDECODABLE = "\udcff"  # Stands for bytes that are not in the file's encoding.
_MAY_HAVE_SLIP = re.compile(r""",\s*[}\]]|\{\s*['\u2018\u201c]|(^|\s)(//|/\*|#)""")


@dataclass(frozen=True)
class InputEntry:
    """One request. How entries are numbered must not change: default ids and seeds come from it."""

    number: int
    place: str  # Where a person finds it, such as "line 3".
    content: str | dict[str, Any] | InvalidParameterError  # JSON, fields, or why it has neither.
    cells: Mapping[str, str | None] | None = None  # A row of CSV as it stands, by column.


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


def slip_in_json(text: str) -> InvalidParameterError | None:
    """The mistakes that people make most, which json reports only as "Expecting property name"."""
    try:
        if _MAY_HAVE_SLIP.search(text):
            json.loads(text)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].lstrip(", \t\n")
        before = text[: len(text) - len(rest)].rstrip()
        if rest.startswith(("}", "]")) and before.endswith(","):
            return bad_entry(f"is not one JSON object: it has a trailing comma before {rest[0]}")
        if rest.startswith(("//", "/*", "#")):
            return bad_entry("is not one JSON object: it has a comment, which JSON does not allow")
        if rest.startswith(("'", "\u2018", "\u201c")):
            return bad_entry(f'is not one JSON object: it quotes with {rest[0]}, and not with "')
    except (ValueError, RecursionError):
        pass  # It is reported when the request is read.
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
