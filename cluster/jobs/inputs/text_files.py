"""Read a JSON array, or a prompt a line, one request at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from samplepool.cluster.jobs.inputs import entries
from samplepool.cluster.jobs.inputs.entries import MAX_LINE_CHARACTERS, InputEntry
from samplepool.cluster.jobs.inputs.formats import BARE_FENCE, FENCE, decoration
from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.sampling.errors import InvalidParameterError

_BLOCK_CHARACTERS = 1 << 16
_SYNTAX = re.compile(r'\\.|["\[\]{},]', re.DOTALL)
_MAX_CLOSING_CHARACTERS = 4096
_TEXT_FENCE = re.compile(r"\s*(```+|~~~+)(te?xt|plaintext)\s*")
# Excel saves a table as text under the name .txt.
_TABLE_HEADER = re.compile(r'(?i)([\w "-]*[\t,;|])* ?"?prompt"?([\t,;|][\w "-]*)*\s*')
_ARRAY_START = re.compile(r'\s*\[\s*("|$)')


def plain_lines(file: IO[str], reading: Reading) -> Iterator[InputEntry]:
    for index, (number, text) in enumerate(entries.numbered_lines(file)):
        if index == 0:
            _check_first_line(number, text[:1000], reading)
        # Further down, a fence that names a language may well be a prompt.
        is_fence = BARE_FENCE.fullmatch(text) or (index == 0 and _TEXT_FENCE.fullmatch(text))
        if is_fence and reading.skip(number, text, "a Markdown fence"):
            continue
        problem = entries.too_long() if len(text) > MAX_LINE_CHARACTERS else entries.not_text(text)
        yield InputEntry(number, f"line {number}", problem or {"prompt": text.removesuffix("\n")})


def _check_first_line(number: int, text: str, reading: Reading) -> None:
    if _TABLE_HEADER.fullmatch(text):
        reading.doubt(number, text, "a table's header (see --input-format csv)")
    elif _ARRAY_START.match(text):
        reading.doubt(number, text, "a JSON array (see --input-format json)")
    elif FENCE.fullmatch(text) and not (BARE_FENCE.fullmatch(text) or _TEXT_FENCE.fullmatch(text)):
        reading.doubt(number, text, "a Markdown fence")


def json_array(file: IO[str]) -> Iterator[InputEntry]:
    for number, text in enumerate(_array_items(file), 1):
        if len(text) > MAX_LINE_CHARACTERS:
            yield InputEntry(number, f"item {number}", entries.too_long())
        else:
            content = _as_prompt(text) or entries.slip_in_json(text) or text
            yield InputEntry(number, f"item {number}", content)


def _as_prompt(text: str) -> dict[str, str] | None:
    """An item that is a string is a prompt."""
    if text.startswith('"') and entries.UNDECODABLE not in text:
        with suppress(ValueError):
            return {"prompt": json.loads(text)}
    return None


class _SeparatorFinder:
    """Finds the commas and the closing bracket of the outermost array, block after block."""

    def __init__(self) -> None:
        self._depth = 0  # Within the current item.
        self._in_string = False

    def find(self, block: str) -> Iterator[re.Match[str]]:
        for match in _SYNTAX.finditer(block):
            sign = match[0]
            if sign == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                continue
            elif sign in "[{":
                self._depth += 1
            elif self._depth and sign in "]}":
                self._depth -= 1
            elif not self._depth and sign in ",]":
                yield match


def _array_items(file: IO[str]) -> Iterator[str]:
    """It only finds where items end. A JSON parser would give up on the file at a bad item."""
    blocks = _after_opening_bracket(_blocks(file))
    separators = _SeparatorFinder()
    item = ""
    count = 0
    for block in blocks:
        start = 0
        for separator in separators.find(block):
            item += block[start : separator.start()]
            if len(item) <= MAX_LINE_CHARACTERS:  # An item that was cut must stay over the limit.
                item = item.strip()
            if item:
                count += 1
                yield item
            item = ""
            start = separator.end()
            if separator[0] == "]":
                if not _is_only_decoration(itertools.chain([block[start:]], blocks)):
                    problem = f"the array ends after item {count}, and more text follows"
                    raise InvalidParameterError("input", problem)
                return
        if len(item) <= MAX_LINE_CHARACTERS:
            item += block[start:]
    problem = f"the array is cut short, or item {count + 1} has an unclosed quote or bracket"
    raise InvalidParameterError("input", problem)


def _after_opening_bracket(blocks: Iterator[str]) -> Iterator[str]:
    first = next((block.lstrip() for block in blocks if block.strip()), "")
    while decoration(first.partition("\n")[0]):
        first = first.partition("\n")[2].lstrip()
    if not first.startswith("["):
        raise InvalidParameterError("input", "it does not start with [" if first else "it is empty")
    return itertools.chain([first[1:]], blocks)


def _is_only_decoration(blocks: Iterator[str]) -> bool:
    text = ""
    for block in blocks:
        text = (text + block).lstrip()
        if len(text) > _MAX_CLOSING_CHARACTERS:
            return False
    return all(decoration(line) for line in text.split("\n") if line.strip())


def _blocks(file: IO[str]) -> Iterator[str]:
    """None of them ends in the middle of an escape."""
    while block := file.read(_BLOCK_CHARACTERS):
        backslashes = len(block) - len(block.rstrip("\\"))
        yield block + file.read(backslashes % 2)
