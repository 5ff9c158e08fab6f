"""Write a job's lines as Parquet or CSV, beside the rows of its input."""

import csv
import io
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from samplepool.cluster.jobs.inputs.formats import suffix_of
from samplepool.cluster.jobs.inputs.input_files import InputFiles
from samplepool.cluster.jobs.inputs.parquet_files import import_arrow
from samplepool.cluster.jobs.tables.answers import (
    OPTIONAL,
    AnswerRow,
    answer_columns,
    arrow_columns,
    kept_names,
    rows_of_line,
    storable,
)
from samplepool.cluster.jobs.tables.input_table import table_of
from samplepool.sampling.errors import InvalidParameterError

_ROW_GROUP_BYTES = 32 << 20
_BLOCK_CHARACTERS = 1 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


def table_format(output: str) -> str | None:
    """By the output's name. None stands for JSON lines."""
    suffix = suffix_of(output)
    if suffix not in ("parquet", "csv", "tsv"):
        return None
    if output.lower().endswith(".gz"):
        raise InvalidParameterError("output", f"{output}: a table is not written with gzip")
    return suffix


class OutputTable:
    """Raises InvalidParameterError, before any work, if the table could not be written."""

    def __init__(self, kind: str, source: InputFiles) -> None:
        if kind == "parquet":
            import_arrow("output")
        self._kind = kind
        self._input = table_of(source)
        if source.format == "parquet":
            self._try_columns()

    def _try_columns(self) -> None:
        """A cell that cannot be converted would otherwise show only once all the work is done."""
        try:
            deque(
                self._input.batches() if self._kind == "parquet" else self._input.rows(), maxlen=0
            )
        except (ValueError, OverflowError, import_arrow("input").ArrowException) as error:
            if isinstance(error, InvalidParameterError):
                raise
            problem = f"has a cell that cannot go into a table of {self._kind}: {error}"
            raise InvalidParameterError("input", problem) from None

    def blocks(
        self, lines: Iterator[bytes], saved: Callable[[], Iterable[bytes]]
    ) -> Iterator[bytes]:
        """The file's content. `lines` come in the input's order, and `saved` gives them in any."""
        rows = (row for line in saved() for row in rows_of_line(line))
        added = answer_columns({x for row in rows for x in OPTIONAL if getattr(row, x) is not None})
        answers = map(rows_of_line, lines)
        write = self._as_parquet if self._kind == "parquet" else self._as_csv
        yield from write(answers, added)

    def _as_parquet(self, answers: Iterator[list[AnswerRow]], added: list[str]) -> Iterator[bytes]:
        arrow = import_arrow("output")
        empty = with_answers(arrow.Table.from_batches([], self._input.schema()), [], added)
        sink = io.BytesIO()
        with arrow.parquet.ParquetWriter(sink, empty.schema) as writer:
            group = []
            size = 0
            for batch in self._input.batches():
                own = list(itertools.islice(answers, len(batch)))
                group.append(with_answers(arrow.table(batch), own, added))
                size += group[-1].nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(group))
                    group = []
                    size = 0
                    yield _drain(sink)
            if group:
                writer.write_table(arrow.concat_tables(group))
        if next(answers, None):
            raise OSError("it has more lines than the input has rows")
        yield _drain(sink)

    def _as_csv(self, answers: Iterator[list[AnswerRow]], added: list[str]) -> Iterator[bytes]:
        text = io.StringIO()
        # With quotes around all text, a spreadsheet that splits at semicolons finds no formula.
        writer = csv.writer(
            text, delimiter="\t" if self._kind == "tsv" else ",", quoting=csv.QUOTE_NONNUMERIC
        )
        writer.writerow(map(_as_cell, [*kept_names(self._input.names, added), *added]))
        for own, rows in zip(self._input.rows(), answers, strict=True):
            for row in rows:
                writer.writerow(map(_as_cell, [*own, *(getattr(row, name) for name in added)]))
            if text.tell() >= _BLOCK_CHARACTERS:
                yield _drain(text).encode()
        yield _drain(text).encode()


def with_answers(table: Any, answers: list[list[AnswerRow]], added: list[str]) -> Any:
    """A pyarrow table with each row once for each of its answers, and the columns `added`."""
    arrow = import_arrow("output")
    if any(len(rows) != 1 for rows in answers) and table.num_columns:
        # `take` cannot do every type.
        repeated = [table.slice(index, 1) for index, rows in enumerate(answers) for _ in rows]
        table = arrow.concat_tables(repeated).combine_chunks()
    names = kept_names(table.column_names, added)
    fields = [field.with_name(name) for field, name in zip(table.schema, names, strict=True)]
    columns = arrow_columns([row for rows in answers for row in rows], added)
    fields += [arrow.field(name, column.type) for name, column in zip(added, columns, strict=True)]
    schema = arrow.schema(fields, _pandas_metadata(table.schema, names))
    return arrow.Table.from_arrays([*table.columns, *columns], schema=schema)


def _pandas_metadata(schema: Any, names: list[str]) -> dict[str, str] | None:
    """It has pandas' index and types. Other libraries' is dropped: they expect every column."""
    metadata = schema.pandas_metadata
    if not metadata:
        return None
    renamed = {old: new for old, new in zip(schema.names, names, strict=True) if old != new}
    for column in metadata["columns"]:
        if new := renamed.get(column.get("field_name")):
            column.update(name=new, field_name=new)
    indices = metadata["index_columns"]
    metadata["index_columns"] = [renamed.get(x, x) if isinstance(x, str) else x for x in indices]
    return {"pandas": json.dumps(metadata)}


def _drain(buffer: Any) -> Any:
    content = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return content


def _as_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which marks it as text."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=_as_text)
    text = storable(_as_text(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
