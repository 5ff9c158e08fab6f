"""Tell what kind of file the input is. Where that would be a guess, the user has to say."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.sampling.errors import InvalidParameterError

FORMATS = ("jsonl", "json", "text", "csv", "parquet")

_BY_SUFFIX = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "txt": "text",
    "text": "text",
    "csv": "csv",
    "tsv": "csv",
    "parquet": "parquet",
}
_UNREADABLE = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a workbook; unpack it, or save it as CSV",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY": "compressed, and not with gzip; unpack it",
    rb"(?s).{257}ustar(  )?\0": "a tar archive; unpack it",
}
# These are text, and version 1 reads their lines as requests.
_NOT_REQUESTS = {
    rb"version https://git-lfs\.": "a Git LFS pointer; run `git lfs pull`",
    rb"\{\\rtf1|%PDF-\d": "an RTF or PDF document; save it as plain text",
}
FENCE = re.compile(r"\s*(```+|~~~+) ?\w*\s*")
BARE_FENCE = re.compile(r"\s*```+\s*")
_COMMENT = re.compile(r"\s*(#|//|/\*.*\*/\s*$)")
_KEY = r"""["'](prompt|prompt_token_ids|messages|body|custom_id)["']\s*:"""
REQUEST = re.compile(rf"\s*(\{{.*)?{_KEY}")
_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 4096


class _LineSample(NamedTuple):
    """Only this much of a line is kept, since one line may be a whole array."""

    start: str
    last_character: str


def decoration(line: str) -> str | None:
    """What a line between JSON values is, if it is only there for people."""
    if FENCE.fullmatch(line):
        return "a Markdown fence"
    return "a comment" if _COMMENT.match(line) else None


def refuse_unreadable(start: bytes, reading: Reading) -> None:
    for pattern, kind in _NOT_REQUESTS.items():
        if re.match(pattern, start) and reading.use_version(2):
            raise InvalidParameterError("input", f"it is {kind}")
    for pattern, kind in _UNREADABLE.items():
        if re.match(pattern, start):
            raise InvalidParameterError("input", f"it is {kind}")


def detect(name: str, file: IO[str], has_prompt_column: bool, reading: Reading) -> str:
    """JSON is known by its content, whatever its name. Any file could pass for text or CSV."""
    by_name = _format_by_name(name, has_prompt_column)
    lines = list(itertools.islice(_line_samples(file), _SAMPLE_LINES))
    plain_format = _by_lines(lines, by_name)
    # In a text file, a line that starts with # is a prompt.
    is_skippable: Callable[[str], object] = FENCE.fullmatch if by_name == "text" else decoration
    content = list(itertools.dropwhile(lambda line: is_skippable(line.start), lines))
    json_format = "jsonl" if _starts_long_request(content) else _by_lines(content, by_name)
    is_other_json = content and json_format in ("json", "jsonl") and json_format != plain_format
    if is_other_json and json_format and reading.use_version(2):
        return json_format
    if plain_format:
        return plain_format
    problem = f"neither its name nor its content shows its format; give one of {', '.join(FORMATS)}"
    raise InvalidParameterError("input", f"{problem} as --input-format")


def starts_with_object(file: IO[str]) -> bool:
    starts = (line.start for line in _line_samples(file) if not decoration(line.start))
    return next(starts, "").startswith("{")


def has_known_suffix(name: str) -> bool:
    return suffix_of(name) in _BY_SUFFIX


def suffix_of(name: str) -> str:
    path = name.lower().partition("?")[0]  # A URL may have a query.
    return path.removesuffix(".gz").rpartition(".")[2]


def _starts_long_request(lines: list[_LineSample]) -> bool:
    """Few of the lines of a pretty-printed request look like one."""
    if len(lines) < 2 or not lines[0].start.startswith("{"):
        return False
    is_open = lines[0].last_character in "{[,:" and lines[1].start.startswith(('"', "{"))
    return is_open and any(REQUEST.match(line.start) for line in lines)


def _by_lines(lines: list[_LineSample], by_name: str | None) -> str | None:
    if not lines:
        return "jsonl"
    starts = [line.start for line in lines]
    # A prompt may look like JSON, so it takes more evidence to overrule these names.
    named_as_text = by_name in ("text", "csv")
    array_start = _ARRAY_OF_OBJECTS if named_as_text else _ARRAY
    if array_start.match("".join(starts[:2])):
        return "jsonl" if _second_line_stands_alone(lines) else "json"
    requests_needed = len(starts) / 2 if named_as_text else 1
    if sum(bool(REQUEST.match(start)) for start in starts) >= requests_needed:
        return "jsonl"
    if by_name:
        return by_name
    if any(start.lstrip().startswith(("{", "[")) for start in starts):
        return "jsonl"
    return None


def _format_by_name(name: str, has_prompt_column: bool) -> str | None:
    by_suffix = _BY_SUFFIX.get(suffix_of(name))
    if has_prompt_column and by_suffix in (None, "text"):
        return "csv"
    return by_suffix


def _second_line_stands_alone(lines: list[_LineSample]) -> bool:
    """Within an array, a value that starts a line follows a comma, a bracket or a colon."""
    starts_value = len(lines) > 1 and lines[1].start.lstrip().startswith(("{", "["))
    return starts_value and lines[0].last_character not in ",[:"


def _line_samples(file: IO[str]) -> Iterator[_LineSample]:
    """One for each line that is not blank."""
    start = ""
    last_character = ""
    while block := file.readline(_SAMPLE_CHARACTERS):
        if text := block.lstrip("\ufeff").strip():
            start = start or text
            last_character = text[-1]
        if start and block.endswith("\n"):
            yield _LineSample(start, last_character)
            start = ""
    if start:
        yield _LineSample(start, last_character)
