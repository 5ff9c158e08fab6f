"""Tell a table's requests from the rows that people and programs put among them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from samplepool.cluster.jobs.inputs.columns import column_key
from samplepool.cluster.jobs.inputs.formats import BARE_FENCE, FENCE
from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.sampling.errors import InvalidParameterError

_MAX_LABEL_CHARACTERS = 200  # A longer cell is none of the things below.
_TOTAL = re.compile(
    r"(?i)\W*((grand |sub-? ?)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計)"
    r"( (rows|prompts|requests))?( ?[:(] ?\d+( \w+)?)?[\s:*)]*"
)
_RULE = re.compile(r"\s*:?[-=][-=+|: ]+")
_FOOTER = re.compile(
    r"(?i)\W*(\d+ (rows?|records?)( (selected|affected|in set).*)?|page \d+( of \d+)?"
    r"|end of (report|file|data)|(generated|exported|printed) (on|by|at|from)\b.*)\W*"
)
_FAILED_FORMULA = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|N/A|ERROR!)")
_NUMBER = re.compile(r"\s*-?\d{1,30}([.,]\d+)?\s*")


class CsvRow(NamedTuple):
    line_number: int  # Where it starts.
    cells: list[str]
    problem: InvalidParameterError | None = None  # Why it has no cells.


def filled(cells: list[str]) -> list[str]:
    """The cells that are not blank."""
    return [cell for cell in cells if cell.strip()]


class RowFilter:
    """Skips the rows that are surely no requests, and warns of those that may be none."""

    def __init__(self, header: list[str], prompt_index: int, reading: Reading) -> None:
        self._header = header
        self._keys = [column_key(name) for name in filled(header)]
        self._prompt_key = column_key(header[prompt_index])
        self._prompt_index = prompt_index
        self._reading = reading
        self._has_kept_row = False
        self._sums = defaultdict[int, float](float)  # Of the kept rows' numbers, by column.
        self._terms = Counter[int]()  # How many numbers other than 0 each sum has.
        self._is_after_fence = False

    def requests(self, rows: Iterable[CsvRow]) -> Iterator[CsvRow]:
        footer: CsvRow | None = None  # The first of the latest rows that stand apart.
        is_after_gap = False
        has_full_row = False
        for row in rows:
            width = len(filled(row.cells))
            if row.problem:
                yield row
            elif width and not self._is_skipped(row):
                is_apart = is_after_gap or len(row.cells) < len(self._keys)
                if width > 1:
                    has_full_row = True
                    footer = None
                elif has_full_row and is_apart:
                    footer = footer or row
                self._has_kept_row = True
                self._add_to_sums(row.cells)
                yield row
            is_after_gap = not width
        if footer:
            self._reading.doubt(footer.line_number, filled(footer.cells)[0], "a footer")

    def _is_skipped(self, row: CsvRow) -> bool:
        if len(row.cells) > 1 and row.cells == self._header:  # Files were joined.
            return True
        cells = filled(row.cells)
        prompt = row.cells[self._prompt_index] if self._prompt_index < len(row.cells) else ""
        if max(len(cells[0]), len(prompt)) > _MAX_LABEL_CHARACTERS:
            return False
        kind, is_certain = self._kind_of(row, cells, prompt.strip())
        if kind and is_certain:
            return self._reading.skip(row.line_number, cells[0], kind)
        if kind:
            self._reading.doubt(row.line_number, prompt or cells[0], kind)
        return False

    def _kind_of(self, row: CsvRow, cells: list[str], prompt: str) -> tuple[str | None, bool]:
        """What the row is if it is no request, and whether that is certain."""
        is_after_fence = self._is_after_fence
        self._is_after_fence = False
        if len(cells) == 1 and FENCE.fullmatch(cells[0]):
            self._is_after_fence = bool(BARE_FENCE.fullmatch(cells[0]))
            return "a Markdown fence", self._is_after_fence or not prompt
        if all(map(_RULE.fullmatch, cells)):
            return "a dividing line", len(cells) > 1 or not self._has_kept_row
        if _TOTAL.fullmatch(cells[0]) or _TOTAL.fullmatch(prompt):
            is_label = _TOTAL.fullmatch(prompt) or _NUMBER.fullmatch(prompt)
            if is_label or not prompt:
                return "a row of totals", not prompt or self._has_sums(row.cells)
        if column_key(prompt) in self._keys:
            keys = [column_key(cell) for cell in cells]
            if self._prompt_key in keys:
                self._refuse_reordered(row, keys)
                return "a second header", len(keys) > 1 and keys == self._keys
        if _FAILED_FORMULA.fullmatch(prompt):
            return "a spreadsheet's error", False
        if len(cells) == 1 and _FOOTER.fullmatch(cells[0]):
            return "a footer", not prompt
        return ("text after the table" if is_after_fence else None), False

    def _refuse_reordered(self, row: CsvRow, keys: list[str]) -> None:
        is_reordered = keys != self._keys and sorted(keys) == sorted(self._keys)
        if is_reordered and self._reading.use_version(2):
            problem = (
                f"line {row.line_number} is a second header, with its columns in another order"
            )
            raise InvalidParameterError("input", problem)

    def _add_to_sums(self, cells: list[str]) -> None:
        for index, number in self._numbers(cells):
            self._sums[index] += number
            self._terms[index] += number != 0

    def _has_sums(self, cells: list[str]) -> bool:
        """A prompt may be the word "Total", but its row would not add up the ones above."""
        return any(
            self._terms[index] > 1 and math.isclose(number, self._sums[index], rel_tol=1e-9)
            for index, number in self._numbers(cells)
            if column_key(self._header[index]) not in ("id", "custom_id", "seed", "")
        )

    def _numbers(self, cells: list[str]) -> Iterator[tuple[int, float]]:
        for index, cell in enumerate(cells[: len(self._header)]):
            if _NUMBER.fullmatch(cell):
                yield index, float(cell.strip().replace(",", "."))
