"""Read JSON lines, a JSON array, or a prompt a line, one request at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from samplepool.cluster.jobs import entries as rows
from samplepool.cluster.jobs.entries import MAX_LINE_CHARACTERS, Row
from samplepool.sampling.errors import InvalidParameterError

_BLOCK_CHARACTERS = 1 << 16
_SYNTAX = re.compile(r'\\.|["\[\]{},]', re.DOTALL)


def json_lines(file: IO[str]) -> Iterator[Row]:
    for number, text in rows.numbered_lines(file):
        fits = len(text) <= MAX_LINE_CHARACTERS
        yield Row(number, f"line {number}", text if fits else rows.too_long())


def plain_lines(file: IO[str]) -> Iterator[Row]:
    for number, text in rows.numbered_lines(file):
        problem = rows.too_long() if len(text) > MAX_LINE_CHARACTERS else rows.not_text(text)
        yield Row(number, f"line {number}", problem or {"prompt": text.removesuffix("\n")})


def json_array(file: IO[str]) -> Iterator[Row]:
    for number, text in enumerate(_items(file), 1):
        if len(text) > MAX_LINE_CHARACTERS:
            yield Row(number, f"item {number}", rows.too_long())
        else:
            yield Row(number, f"item {number}", _as_prompt(text) or text)


def _as_prompt(text: str) -> dict[str, str] | None:
    if text.startswith('"') and rows.UNDECODABLE not in text:
        with suppress(ValueError):
            return {"prompt": json.loads(text)}
    return None


def _items(file: IO[str]) -> Iterator[str]:
    """It only finds where items end. A JSON parser would give up on the file at a bad item."""
    blocks = _blocks(file)
    block = next((block.lstrip() for block in blocks if block.strip()), "")
    if not block.startswith("["):
        raise InvalidParameterError("input", "it does not start with [")
    block, item, count, depth, in_string = block[1:] or next(blocks, ""), "", 0, 0, False
    while block:
        start = 0
        for match in _SYNTAX.finditer(block):
            sign = match[0]
            if sign == '"':
                in_string = not in_string
            elif in_string:
                continue
            elif sign in "[{":
                depth += 1
            elif depth:
                depth -= sign in "]}"
            elif sign in ",]":
                item += block[start : match.start()]
                if len(item) > MAX_LINE_CHARACTERS or (item := item.strip()):
                    count += 1
                    yield item
                item, start = "", match.end()
                if sign == "]":
                    if block[start:].strip() or any(map(str.strip, blocks)):
                        problem = f"the array ends after item {count}, and more text follows"
                        raise InvalidParameterError("input", problem)
                    return
        if len(item) <= MAX_LINE_CHARACTERS:
            item += block[start:]
        block = next(blocks, "")
    problem = f"the array is cut short, or item {count + 1} has an unclosed quote or bracket"
    raise InvalidParameterError("input", problem)


def _blocks(file: IO[str]) -> Iterator[str]:
    """None of them ends in the middle of an escape."""
    while block := file.read(_BLOCK_CHARACTERS):
        backslashes = len(block) - len(block.rstrip("\\"))
        yield block + file.read(backslashes % 2)
