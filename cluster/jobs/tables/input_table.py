"""A job's input as a table, with a row for each of its requests, in their order."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol
from urllib.parse import unquote

from samplepool.cluster.jobs.inputs.entries import InputEntry
from samplepool.cluster.jobs.inputs.input_files import InputFiles
from samplepool.cluster.jobs.inputs.parquet_files import import_arrow
from samplepool.cluster.jobs.tables.answers import storable
from samplepool.sampling.errors import InvalidParameterError

_BATCH_ROWS = 256
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ARROW_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}


class InputTable(Protocol):
    names: list[str]

    def rows(self) -> Iterator[list[Any]]:
        """As Python's values."""

    def schema(self) -> Any:
        """This and `batches` need pyarrow."""

    def batches(self) -> Iterator[Any]: ...


def table_of(source: InputFiles) -> InputTable:
    """Raises InvalidParameterError if the files' columns do not go together."""
    return ParquetTable(source) if source.format == "parquet" else EntryTable(source)


class ParquetTable:
    """A column that some files lack is null in their rows. Folders named `key=value` add one."""

    def __init__(self, source: InputFiles) -> None:
        self._arrow = arrow = import_arrow("input")
        self._files = {path: file for path, file in source.files.items() if file.total}
        self._files = self._files or source.files
        schemas = []
        for file in self._files.values():
            with file.as_parquet() as parquet:
                schemas.append(parquet.schema_arrow)
        try:
            schema = arrow.unify_schemas(schemas, promote_options="permissive")
        except arrow.ArrowException as error:
            raise InvalidParameterError(
                "input", f"its columns make no one table: {error}"
            ) from None
        for key in dict.fromkeys(key for path in self._files for key in _partitions(path)):
            if key not in schema.names:
                schema = schema.append(arrow.field(key, arrow.string()))
        if len(schemas) > 1:  # One file may lack a column that another requires.
            schema = arrow.schema([field.with_nullable(True) for field in schema], schema.metadata)
        self._schema = schema
        self.names: list[str] = schema.names

    def schema(self) -> Any:
        return self._schema

    def batches(self) -> Iterator[Any]:
        for path, file in self._files.items():
            with file.as_parquet() as parquet:
                for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                    yield self._conformed(batch, _partitions(path))

    def rows(self) -> Iterator[list[Any]]:
        for batch in self.batches():
            yield from map(list, zip(*map(self._as_values, batch.columns), strict=True))

    def _conformed(self, batch: Any, partitions: dict[str, str | None]) -> Any:
        columns = [
            batch[field.name].cast(field.type)
            if field.name in batch.schema.names
            else self._arrow.array([partitions.get(field.name)] * len(batch)).cast(field.type)
            for field in self._schema
        ]
        return self._arrow.record_batch(columns, schema=self._schema)

    def _as_values(self, column: Any) -> list[Any]:
        """Python's own times have no nanoseconds."""
        is_time = self._arrow.types.is_timestamp(column.type) or self._arrow.types.is_time(
            column.type
        )
        values: list[Any] = (column.cast(self._arrow.string()) if is_time else column).to_pylist()
        return values


class EntryTable:
    """The cells of CSV are text. A key of JSON has its values' type, or else holds their JSON."""

    def __init__(self, source: InputFiles) -> None:
        self._source = source
        kinds: dict[str, set[type]] = defaultdict(set)
        for entry in source.entries():
            for name, value in _record_of(entry).items():
                kinds[name].add(_kind_of(value))
        self._types = {name: _common_type(found) for name, found in kinds.items()}
        self.names = list(map(storable, self._types))

    def rows(self) -> Iterator[list[Any]]:
        for record in map(_record_of, self._source.entries()):
            yield [_as_type(record.get(name), kind) for name, kind in self._types.items()]

    def schema(self) -> Any:
        types = (_ARROW_TYPES.get(kind, "string") for kind in self._types.values())
        return import_arrow("output").schema(zip(self.names, types, strict=True))

    def batches(self) -> Iterator[Any]:
        arrow = import_arrow("output")
        schema = self.schema()
        rows = self.rows()
        while some := list(itertools.islice(rows, _BATCH_ROWS)):
            # A struct keeps its length even if no line could be read, and there is no column.
            yield arrow.RecordBatch.from_struct_array(
                arrow.array(map(tuple, some), arrow.struct(schema))
            )


def _partitions(path: str) -> dict[str, str | None]:
    folders = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {key: None if value == _NO_PARTITION else unquote(value) for key, value in folders}


def _record_of(entry: InputEntry) -> Any:
    """An entry that cannot be read has an error, and nothing in its row."""
    if entry.cells is not None:
        return entry.cells
    content: Any = entry.content
    try:
        record = json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


class _LongInteger(int):
    """It fits in 64 bits, but a float would lose some of its digits."""


def _kind_of(value: object) -> type:
    if type(value) is int and abs(value) > 2**53:
        return _LongInteger if -(2**63) <= value < 2**63 else object
    return type(value)


def _common_type(kinds: set[type]) -> type:
    """`object` stands for JSON."""
    kinds = kinds - {type(None)}
    fitting: dict[type, set[type]] = {
        str: {str},
        bool: {bool},
        int: {int, _LongInteger},
        float: {int, float},
    }
    return next((kind for kind, held in fitting.items() if kinds <= held), object)


def _as_type(value: Any, kind: type) -> Any:
    if value is None:
        return None
    return storable(json.dumps(value, ensure_ascii=False) if kind is object else kind(value))
