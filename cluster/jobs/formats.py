"""Tell what kind of file the input is. Where that would be a guess, the user has to say."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from samplepool.sampling.errors import InvalidParameterError

FORMATS = ("jsonl", "json", "text", "csv", "parquet")

_BY_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "txt": "text", "text": "text"}
_BY_SUFFIX |= {"csv": "csv", "tsv": "csv", "parquet": "parquet"}
_UNREADABLE = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a workbook; unpack it, or save it as CSV",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY": "compressed, and not with gzip; unpack it",
    rb"(?s).{257}ustar(  )?\0": "a tar archive; unpack it",
}
_KEY = r"""["'](prompt|prompt_token_ids|messages|body|custom_id)["']\s*:"""
_REQUEST = re.compile(rf"\s*(\{{.*)?{_KEY}")
_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 4096


def refuse_unreadable(start: bytes) -> None:
    for pattern, kind in _UNREADABLE.items():
        if re.match(pattern, start):
            raise InvalidParameterError("input", f"it is {kind}")


def detect(name: str, file: IO[str], has_prompt_column: bool) -> str:
    """JSON is known by its content, whatever its name. Any file could pass for text or CSV."""
    suffix = name.lower().partition("?")[0].removesuffix(".gz").rpartition(".")[2]
    by_name = _BY_SUFFIX.get(suffix)
    if has_prompt_column and by_name in (None, "text"):
        by_name = "csv"
    lines = list(itertools.islice(_outlines(file), _SAMPLE_LINES))
    starts = [start for start, _ in lines]
    if not lines:
        return "jsonl"
    is_other = by_name in ("text", "csv")
    if (_ARRAY_OF_OBJECTS if is_other else _ARRAY).match("".join(starts[:2])):
        # In an array, a value that starts a line follows a comma or a bracket.
        has_second_value = len(lines) > 1 and starts[1].lstrip().startswith(("{", "["))
        return "jsonl" if has_second_value and lines[0][1] not in ",[:" else "json"
    # A prompt may quote a request, so a few such lines do not overrule the file's name.
    if sum(bool(_REQUEST.match(x)) for x in starts) >= (len(starts) / 2 if is_other else 1):
        return "jsonl"
    if by_name:
        return by_name
    if any(start.lstrip().startswith(("{", "[")) for start in starts):
        return "jsonl"
    problem = f"neither its name nor its content shows its format; give one of {', '.join(FORMATS)}"
    raise InvalidParameterError("input", f"{problem} as --input-format")


def _outlines(file: IO[str]) -> Iterator[tuple[str, str]]:
    """The start and the last character of each line with any. One line may be a whole array."""
    start = last = ""
    while piece := file.readline(_SAMPLE_CHARACTERS):
        if text := piece.lstrip("\ufeff").strip():
            start, last = start or text, text[-1]
        if start and piece.endswith("\n"):
            yield start, last
            start = ""
    if start:
        yield start, last
