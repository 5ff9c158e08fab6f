"""Read CSV and Parquet. A column gives the prompt, and others may give a request's fields."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from samplepool.cluster.jobs import entries as rows
from samplepool.cluster.jobs.entries import MAX_LINE_CHARACTERS, Row
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

Note = Callable[[str], None]

_FIELDS = {*SamplingParams.model_fields, "custom_id", "response_format", "max_completion_tokens"}
_REALS = {name for name, x in SamplingParams.model_fields.items() if x.annotation is float}
_VERBATIM, _WORDS = ("prompt", "custom_id"), ("stop", "bad_words")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


def _match_columns(names: Sequence[str], prompt_column: str | None) -> dict[str, int]:
    """The column of each field that has one. It is empty if the prompt has none."""
    keys = [_key(name) for name in names]
    wanted = _key(prompt_column or ("prompt" if "prompt" in keys else "messages"))
    if wanted not in keys:
        return {}
    columns: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key != wanted and key not in _FIELDS:
            continue
        if columns.setdefault("prompt" if key == wanted else key, index) != index:
            raise InvalidParameterError("input", f"two of its columns are named {names[index]!r}")
    if wanted == "messages":
        columns["messages"] = columns.pop("prompt")
    return columns


def csv_rows(file: IO[str], prompt_column: str | None, note: Note) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS + 1))
    lines = rows.cut_lines(file)
    skipped, heading, dialect = _find_header(lines, prompt_column)
    header = next(csv.reader([heading], **dialect))
    lines = ("\n" if line == f"\ufeff{heading}" else line for line in lines)  # A joined file's.
    columns = _match_columns(header, prompt_column)
    reader = csv.reader(lines, strict=True, **dialect)
    note(_describe(header, columns))
    number = 0
    while True:
        first_line = skipped + reader.line_num + 1
        content: dict[str, Any] | InvalidParameterError
        try:
            if (cells := next(reader, None)) is None:
                return
            if not _width(cells) or (len(cells) > 1 and cells == header):  # As in joined files.
                continue
            content = _csv_fields(cells, len(header), columns)
        except InvalidParameterError as error:
            content = error
        except csv.Error as error:
            if skipped + reader.line_num > first_line:  # Nothing shows where the next row starts.
                problem = f"a quote in the row at line {first_line} is not closed properly"
                raise InvalidParameterError("input", problem) from None
            content = rows.bad_row(f"is not valid CSV: {str(error)!a}")
        number += 1
        yield Row(number, f"row {number} (line {first_line})", content)


def parquet_rows(file: IO[bytes], prompt_column: str | None, note: Note) -> Iterator[Row]:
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
        if not (columns := _match_columns(names, prompt_column)):
            raise _no_prompt_column(prompt_column, f"its columns are {', '.join(names)}")
        note(_describe(names, columns))
        chosen = [names[index] for index in columns.values()]
        batches = table.iter_batches(64, columns=chosen, use_threads=False)
        entries = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, entry in enumerate(entries, 1):
            cells = zip(columns, chosen, strict=True)
            fields = {field: _parquet_value(field, entry[name]) for field, name in cells}
            prompt = fields.get("prompt")
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                fields["messages"] = fields.pop("prompt")
            yield Row(number, f"row {number}", fields)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InvalidParameterError("input", str(error)) from None


def _describe(names: Sequence[str], columns: dict[str, int]) -> str:
    used = [names[index] for index in columns.values()]
    ignored = [name for name in names if name.strip() and name not in used]
    return f"Columns used: {', '.join(used)}; ignored: {', '.join(ignored) or 'none'}"


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find_header(
    lines: Iterator[str], prompt_column: str | None
) -> tuple[int, str, dict[str, Any]]:
    """The number of its line, that line, and the dialect. A title or `sep=;` may come before it."""
    titles: list[str] = []
    for line in itertools.islice(lines, _MOST_TITLE_LINES):
        # The header of a single column holds no delimiter, so none may split its prompts.
        for delimiter in [sign for sign in _DELIMITERS if sign in line] + ["\0"]:
            padded = line.count(delimiter) == line.count(f"{delimiter} ") > 0
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
            with suppress(csv.Error):
                *above, header = (next(csv.reader([x], **dialect), []) for x in [*titles, line])
                # Under a line as wide as itself, it is a row of data that holds the same word.
                is_widest = all(_width(cells) < max(_width(header), 2) for cells in above)
                if is_widest and _match_columns(header, prompt_column):
                    return len(titles) + 1, line, dialect
        titles.append(line[:1000])
    first = next(filter(None, map(str.strip, titles)), "")
    raise _no_prompt_column(prompt_column, f"it starts with {first[:200]!r}")


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _no_prompt_column(prompt_column: str | None, found: str) -> InvalidParameterError:
    problem = f"it has no column named {prompt_column or 'prompt'!r}, so give --prompt-column"
    return InvalidParameterError("input", f"{problem}; {found}")


def _csv_fields(cells: list[str], width: int, columns: dict[str, int]) -> dict[str, Any]:
    if sum(map(len, cells)) >= MAX_LINE_CHARACTERS - len(cells):
        raise rows.too_long()
    if any(map(str.strip, cells[width:])):
        raise rows.bad_row(f"has {len(cells)} cells under a header of {width}; is a quote missing?")
    given = {field: cells[at] for field, at in columns.items() if at < len(cells) and cells[at]}
    if problem := rows.not_text("".join(given.values())):
        raise problem
    return {field: _csv_value(field, cell) for field, cell in given.items()}


def _csv_value(field: str, cell: str) -> Any:
    """Numbers stay as text, which the validation of a request accepts."""
    if field in _VERBATIM:
        return cell
    if (nested := _as_json(cell)) is not None:
        return nested
    if field in _REALS:  # None of them runs to thousands, so a comma is a decimal one.
        return cell.replace(",", ".").strip() or None
    if field not in _WORDS and re.fullmatch(r"\s*\d+\.\d{3}\s*", cell):
        raise InvalidParameterError(field, f"{cell!r} is ambiguous; write it without the point")
    return cell if field in _WORDS else cell.strip() or None


def _parquet_value(field: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return None if cell == [] and field == "logit_bias" else _without_padding(cell)
    nested = None if field in _VERBATIM else _as_json(cell)
    return (cell or None) if nested is None else nested


def _without_padding(value: Any) -> Any:
    """A struct has every row's keys, and a chat template can tell a null from a missing key."""
    match value:
        case dict():
            return {key: _without_padding(x) for key, x in value.items() if x is not None}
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
