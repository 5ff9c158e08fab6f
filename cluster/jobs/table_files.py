"""Read CSV and Parquet. A column gives the prompt, and others may give a request's fields."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from samplepool.cluster.jobs.entries import (
    MAX_LINE_CHARACTERS,
    InputEntry,
    bad_entry,
    cut_lines,
    not_text,
    too_long,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

Note = Callable[[str], None]  # Tells the user how the file is being read.

_FIELDS = {*SamplingParams.model_fields, "custom_id", "response_format", "max_completion_tokens"}
_REALS = {name for name, field in SamplingParams.model_fields.items() if field.annotation is float}
_VERBATIM = ("prompt", "custom_id")  # These are never read as JSON.
_WORDS = ("stop", "bad_words")  # Spaces around these count.
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


@dataclass(frozen=True, kw_only=True)
class _CsvHeader:
    line_number: int
    text: str
    cells: list[str]
    dialect: dict[str, Any]  # Options for csv.reader.
    columns: dict[str, int]  # By the field that each gives.


def csv_entries(file: IO[str], prompt_column: str | None, note: Note) -> Iterator[InputEntry]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS + 1))
    lines = cut_lines(file)
    header = _find_header(lines, prompt_column)
    note(_describe(header.cells, header.columns))
    for number, (line_number, cells) in enumerate(_csv_records(lines, header), 1):
        content = _csv_content(cells, header) if isinstance(cells, list) else cells
        yield InputEntry(number, f"row {number} (line {line_number})", content)


def parquet_entries(file: IO[bytes], prompt_column: str | None, note: Note) -> Iterator[InputEntry]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        problem = "it needs pyarrow: run `pip install pyarrow`, or install the extra `parquet`"
        raise InvalidParameterError("input", problem) from None
    try:
        # By default it would read a whole row group at once, which may be the whole file.
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = _match_columns(names, prompt_column)
        if not columns:
            raise _no_prompt_column(prompt_column, f"its columns are {', '.join(names)}")
        note(_describe(names, columns))
        name_by_field = {field: names[index] for field, index in columns.items()}
        chosen = list(name_by_field.values())
        batches = table.iter_batches(64, columns=chosen, use_threads=False)
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield InputEntry(number, f"row {number}", _parquet_fields(record, name_by_field))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InvalidParameterError("input", str(error)) from None


def _match_columns(names: Sequence[str], prompt_column: str | None) -> dict[str, int]:
    """The column of each field that has one. It is empty if the prompt has none."""
    keys = [_key(name) for name in names]
    prompt_key = _key(prompt_column or ("prompt" if "prompt" in keys else "messages"))
    if prompt_key not in keys:
        return {}
    columns: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key != prompt_key and key not in _FIELDS:
            continue
        field = "prompt" if key == prompt_key else key
        if field in columns:
            raise InvalidParameterError("input", f"two of its columns are named {names[index]!r}")
        columns[field] = index
    if prompt_key == "messages":
        columns["messages"] = columns.pop("prompt")
    return columns


def _describe(names: Sequence[str], columns: dict[str, int]) -> str:
    used = [names[index] for index in columns.values()]
    ignored = [name for name in names if name.strip() and name not in used]
    return f"Columns used: {', '.join(used)}; ignored: {', '.join(ignored) or 'none'}"


def _key(name: str) -> str:
    """A column called "Max Tokens" gives max_tokens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find_header(lines: Iterator[str], prompt_column: str | None) -> _CsvHeader:
    """Read up to and including the header. A title or `sep=;` may come before it."""
    titles: list[str] = []
    for line in itertools.islice(lines, _MAX_TITLE_LINES):
        for dialect in _possible_dialects(line):
            with suppress(csv.Error):
                above = [_split_line(title, dialect) for title in titles]
                cells = _split_line(line, dialect)
                # Under a line as wide as itself, it is a row of data that holds the same word.
                is_widest = all(_width(title) < max(_width(cells), 2) for title in above)
                if is_widest and (columns := _match_columns(cells, prompt_column)):
                    return _CsvHeader(
                        line_number=len(titles) + 1,
                        text=line,
                        cells=cells,
                        dialect=dialect,
                        columns=columns,
                    )
        titles.append(line[:1000])
    first = next(filter(None, map(str.strip, titles)), "")
    raise _no_prompt_column(prompt_column, f"it starts with {first[:200]!r}")


def _possible_dialects(header: str) -> Iterator[dict[str, Any]]:
    delimiters = [sign for sign in _DELIMITERS if sign in header]
    # The header of a single column holds no delimiter, and none may split its prompts.
    for delimiter in [*delimiters, "\0"]:
        is_padded = header.count(delimiter) == header.count(f"{delimiter} ") > 0
        yield {"delimiter": delimiter, "skipinitialspace": is_padded}


def _split_line(line: str, dialect: dict[str, Any]) -> list[str]:
    return next(csv.reader([line], **dialect), [])


def _width(cells: list[str]) -> int:
    """How many of the cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _no_prompt_column(prompt_column: str | None, found: str) -> InvalidParameterError:
    problem = f"it has no column named {prompt_column or 'prompt'!r}, so give --prompt-column"
    return InvalidParameterError("input", f"{problem}; {found}")


def _csv_records(
    lines: Iterator[str], header: _CsvHeader
) -> Iterator[tuple[int, list[str] | InvalidParameterError]]:
    """For each row that holds a request: the line where it starts, and its cells or its fault."""
    # Files that were joined repeat the header, perhaps after a byte order mark.
    lines = ("\n" if line == f"\ufeff{header.text}" else line for line in lines)
    reader = csv.reader(lines, strict=True, **header.dialect)
    while True:
        first_line = header.line_number + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            last_line = header.line_number + reader.line_num
            if last_line > first_line:  # Nothing shows where the next row starts.
                problem = f"a quote in the row at line {first_line} is not closed properly"
                raise InvalidParameterError("input", problem) from None
            yield first_line, bad_entry(f"is not valid CSV: {str(error)!a}")
            continue
        if cells is None:
            return
        is_header = len(cells) > 1 and cells == header.cells
        if _width(cells) and not is_header:
            yield first_line, cells


def _csv_content(cells: list[str], header: _CsvHeader) -> dict[str, Any] | InvalidParameterError:
    width = len(header.cells)
    if sum(map(len, cells)) >= MAX_LINE_CHARACTERS - len(cells):
        return too_long()
    if any(map(str.strip, cells[width:])):
        return bad_entry(f"has {len(cells)} cells under a header of {width}; is a quote missing?")
    given = {
        field: cells[index]
        for field, index in header.columns.items()
        if index < len(cells) and cells[index]
    }
    if problem := not_text("".join(given.values())):
        return problem
    try:
        return {field: _csv_value(field, cell) for field, cell in given.items()}
    except InvalidParameterError as error:
        return error


def _csv_value(field: str, cell: str) -> Any:
    """Numbers stay as text, which the validation of a request accepts."""
    if field in _VERBATIM:
        return cell
    if (nested := _as_json(cell)) is not None:
        return nested
    if field in _REALS:  # None of them runs to thousands, so a comma is a decimal one.
        return cell.replace(",", ".").strip() or None
    if field in _WORDS:
        return cell
    if re.fullmatch(r"\s*\d+\.\d{3}\s*", cell):  # "1.000" is one, or a thousand.
        raise InvalidParameterError(field, f"{cell!r} is ambiguous; write it without the point")
    return cell.strip() or None


def _parquet_fields(record: dict[str, Any], name_by_field: dict[str, str]) -> dict[str, Any]:
    fields = {field: _parquet_value(field, record[name]) for field, name in name_by_field.items()}
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        fields["messages"] = fields.pop("prompt")
    return fields


def _parquet_value(field: str, cell: Any) -> Any:
    if field == "logit_bias" and cell == []:  # An empty map looks like a list.
        return None
    if not isinstance(cell, str):
        return _without_padding(cell)
    if field not in _VERBATIM and (nested := _as_json(cell)) is not None:
        return nested
    return cell or None


def _without_padding(value: Any) -> Any:
    """A struct has every row's keys, and a chat template can tell a null from a missing key."""
    match value:
        case dict():
            return {key: _without_padding(item) for key, item in value.items() if item is not None}
        case [tuple((str() | int(), _)), *_]:  # A map.
            return _without_padding(dict(value))
        case [dict() | list(), *_]:
            return list(map(_without_padding, value))
    return value


def _as_json(cell: str) -> Any:
    if cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return None
