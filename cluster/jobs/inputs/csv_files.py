"""Read CSV and TSV. A column gives the prompt, and others may give a request's fields."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from samplepool.cluster.jobs.inputs.columns import (
    VERBATIM,
    WORDS,
    as_json,
    describe_columns,
    match_columns,
    no_prompt_column,
)
from samplepool.cluster.jobs.inputs.csv_rows import CsvRow, RowFilter, filled
from samplepool.cluster.jobs.inputs.entries import (
    MAX_LINE_CHARACTERS,
    InputEntry,
    bad_entry,
    cut_lines,
    not_text,
    too_long,
)
from samplepool.cluster.jobs.inputs.reading import Reading, doubt_about_word
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_REALS = {name for name, field in SamplingParams.model_fields.items() if field.annotation is float}
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_QUOTE_ADVICE = "if quotes are part of the text, pass --no-input-quotes"


@dataclass(frozen=True, kw_only=True)
class _CsvHeader:
    line_number: int
    text: str
    cells: list[str]
    dialect: dict[str, Any]  # Options for csv.reader.
    columns: dict[str, int]  # By the field that each gives.


class _RowLines:
    """Feeds csv.reader, and keeps what shows whether a row's quotes were meant as quoting."""

    def __init__(self, lines: Iterator[str], header: _CsvHeader) -> None:
        self._lines = lines
        self._header = header
        self.start_row()

    def start_row(self) -> None:
        self.first = ""
        self.count = 0  # Blank lines are left out.
        self.quotes = 0
        self.delimiter_counts: set[int] = set()

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            # Files that were joined repeat the header, perhaps after a byte order mark.
            if line == f"\ufeff{self._header.text}":
                line = "\n"
            if not line.isspace():
                self.first = self.first or line
                self.count += 1
                self.quotes += line.count('"')
                self.delimiter_counts.add(line.count(self._header.dialect["delimiter"]))
            yield line


def csv_entries(
    file: IO[str],
    reading: Reading,
    *,
    prompt_column: str | None,
    quotes: bool | None,
    is_named_tsv: bool,
) -> Iterator[InputEntry]:
    """`quotes` says whether quotes enclose cells. If it is None they do, and doubts are named."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS + 1))
    lines = cut_lines(file)
    header = _find_header(lines, prompt_column, quotes, reading)
    reading.notes.add(describe_columns(header.cells, header.columns))
    if header.line_number > 1:
        reading.notes.add(f"The header is line {header.line_number}; the lines above are ignored")
    delimiter = header.dialect["delimiter"]
    rows = _rows(
        _RowLines(lines, header),
        header,
        reading,
        # A program that quotes the header knows how to quote.
        checks_quotes=quotes is None and '"' not in header.text,
        is_tsv=delimiter == "\t" or (delimiter == "\0" and is_named_tsv),
    )
    if re.fullmatch(r"\| .* \|\s*", header.text) and reading.use_version(2):  # A Markdown table.
        rows = (row._replace(cells=[cell.strip() for cell in row.cells]) for row in rows)
    prompt_index = header.columns["prompt" if "prompt" in header.columns else "messages"]
    requests = RowFilter(header.cells, prompt_index, reading).requests(rows)
    last_named = max((index for index, name in enumerate(header.cells) if name.strip()), default=0)
    names = _distinct_names(header.cells[: last_named + 1])
    for number, row in enumerate(requests, 1):
        content = row.problem or _csv_content(row.cells, header)
        if isinstance(content, dict):
            _check_fields(content, row, reading)
            # It may be the rest of a prompt that holds the delimiter.
            if unnamed := filled(row.cells[last_named + 1 :]):
                problem = "is in a column without a name, and is ignored"
                reading.warn(row.line_number, unnamed[0], problem)
        cells = dict.fromkeys(names) | dict(zip(names, row.cells, strict=False))
        for index, cell in enumerate(row.cells[len(names) :], len(names)):
            if cell:
                cells[f"column_{index + 1}"] = cell
        yield InputEntry(number, f"row {number} (line {row.line_number})", content, cells)


def _distinct_names(header: list[str]) -> list[str]:
    """A column without a name of its own is named by its place."""
    names: list[str] = []
    for place, cell in enumerate(header, 1):
        name = cell.strip() or f"column_{place}"
        while name in names:
            name += f"_{place}"
        names.append(name)
    return names


def _find_header(
    lines: Iterator[str], prompt_column: str | None, quotes: bool | None, reading: Reading
) -> _CsvHeader:
    """Read up to and including the header. A title or `sep=;` may come before it."""
    titles: list[str] = []
    for line in itertools.islice(lines, _MAX_TITLE_LINES):
        for dialect in _possible_dialects(line, quotes):
            with suppress(csv.Error):
                above = [_split_line(title, dialect) for title in titles]
                cells = _split_line(line, dialect)
                # Under a line as wide as itself, it is a row of data that holds the same word.
                width = max(len(filled(cells)), 2)
                is_widest = all(len(filled(title)) < width for title in above)
                if is_widest and (columns := match_columns(cells, prompt_column, reading)):
                    return _CsvHeader(
                        line_number=len(titles) + 1,
                        text=line,
                        cells=cells,
                        dialect=dialect,
                        columns=columns,
                    )
        titles.append(line[:1000])
    first = next(filter(None, map(str.strip, titles)), "")
    if not first:
        raise InvalidParameterError("input", "it is empty, or starts with too many blank lines")
    raise no_prompt_column(prompt_column, f"it starts with {first[:200]!r}")


def _possible_dialects(header: str, quotes: bool | None) -> Iterator[dict[str, Any]]:
    delimiters = [sign for sign in _DELIMITERS if sign in header]
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    # The header of a single column holds no delimiter, and none may split its prompts.
    for delimiter in [*delimiters, "\0"]:
        is_padded = header.count(delimiter) == header.count(f"{delimiter} ") > 0
        yield {"delimiter": delimiter, "skipinitialspace": is_padded, "quoting": quoting}


def _split_line(line: str, dialect: dict[str, Any]) -> list[str]:
    return next(csv.reader([line], **dialect), [])


def _rows(
    lines: _RowLines, header: _CsvHeader, reading: Reading, *, checks_quotes: bool, is_tsv: bool
) -> Iterator[CsvRow]:
    reader = csv.reader(lines, strict=True, **header.dialect)
    while True:
        first_line = header.line_number + reader.line_num + 1
        lines.start_row()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            last_line = header.line_number + reader.line_num
            if last_line > first_line:  # Nothing shows where the next row starts.
                problem = f"a quote in the row at line {first_line} is not closed properly"
                raise InvalidParameterError("input", f"{problem}; {_QUOTE_ADVICE}") from None
            problem = f"is not valid CSV: {str(error)!a}"
            if lines.quotes:
                problem += f"; a quote is not closed at the end of its cell; {_QUOTE_ADVICE}"
            yield CsvRow(first_line, [], bad_entry(problem))
            continue
        if cells is None:
            return
        if checks_quotes and (doubt := _doubt_about_quotes(lines, cells, is_tsv)):
            advice = f"{_QUOTE_ADVICE}, and if not, --input-quotes"
            reading.warn(first_line, lines.first, f"{doubt}; {advice}")
        yield CsvRow(first_line, cells)


def _doubt_about_quotes(lines: _RowLines, cells: list[str], is_tsv: bool) -> str | None:
    """Spreadsheets quote cells in TSV, but most other programs and people do not."""
    if not lines.quotes:
        return None
    could_each_be_a_row = is_tsv or len(lines.delimiter_counts) == 1
    if lines.count > 1 and could_each_be_a_row:
        return "opens a quote that joins it with the next lines into one request"
    has_lost_quotes = lines.quotes > sum(cell.count('"') for cell in cells)
    if is_tsv and has_lost_quotes and '""' not in lines.first:
        return "loses the quotes around a cell"
    return None


def _check_fields(fields: dict[str, Any], row: CsvRow, reading: Reading) -> None:
    if "prompt" not in fields and "messages" not in fields:
        problem = "has nothing in the column of prompts, and gets an error line"
        reading.warn(row.line_number, filled(row.cells)[0], problem)
    for field in WORDS:
        word = fields.get(field)
        if isinstance(word, str) and (doubt := doubt_about_word(word)):
            reading.warn(row.line_number, word, f"{doubt}; write {field} as a list in JSON")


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
    if field in VERBATIM:
        return cell
    if (nested := as_json(cell)) is not None:
        return nested
    if field in _REALS:  # None of them runs to thousands, so a comma is a decimal one.
        return cell.replace(",", ".").strip() or None
    if field in WORDS:
        return cell
    if re.fullmatch(r"\s*\d+\.\d{3}\s*", cell):  # "1.000" is one, or a thousand.
        raise InvalidParameterError(field, f"{cell!r} is ambiguous; write it without the point")
    return cell.strip() or None
