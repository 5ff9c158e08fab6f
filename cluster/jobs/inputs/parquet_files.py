"""Read Parquet. A column gives the prompt, and others may give a request's fields."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

from samplepool.cluster.jobs.inputs.columns import (
    VERBATIM,
    WORDS,
    as_json,
    describe_columns,
    match_columns,
    no_prompt_column,
)
from samplepool.cluster.jobs.inputs.entries import InputEntry
from samplepool.cluster.jobs.inputs.reading import Reading, doubt_about_word
from samplepool.sampling.errors import InvalidParameterError


def import_arrow(field: str) -> Any:
    """The module pyarrow, with `parquet`. An error names `field`."""
    try:
        import pyarrow.parquet
    except ImportError:
        problem = "it needs pyarrow: run `pip install pyarrow`, or install the extra `parquet`"
        raise InvalidParameterError(field, problem) from None
    return pyarrow


def open_parquet(file: IO[bytes]) -> Any:
    # By default it would read a whole row group at once, which may be the whole file.
    return import_arrow("input").parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def parquet_entries(
    file: IO[bytes], prompt_column: str | None, reading: Reading
) -> Iterator[InputEntry]:
    pyarrow = import_arrow("input")
    try:
        table = open_parquet(file)
        names = table.schema_arrow.names
        columns = match_columns(names, prompt_column, reading)
        if not columns:
            raise no_prompt_column(prompt_column, f"its columns are {', '.join(names)}")
        reading.notes.add(describe_columns(names, columns))
        name_by_field = {field: names[index] for field, index in columns.items()}
        chosen = list(name_by_field.values())
        batches = table.iter_batches(64, columns=chosen, use_threads=False)
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            fields = record_fields(record, name_by_field)
            _check_fields(fields, number, reading)
            yield InputEntry(number, f"row {number}", fields)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InvalidParameterError("input", str(error)) from None


def _check_fields(fields: dict[str, Any], number: int, reading: Reading) -> None:
    seed = fields.get("seed")
    # pandas turns a column of integers into floats if one of them is missing.
    if isinstance(seed, float) and abs(seed) >= 2**53:
        problem = "is a seed stored as a float, which has lost digits; store it as an integer"
        reading.warn(number, str(seed), problem, unit="Row")
    for field in WORDS:
        word = fields.get(field)
        if isinstance(word, str) and (doubt := doubt_about_word(word)):
            reading.warn(number, word, f"{doubt}; store {field} as a list", unit="Row")


def record_fields(record: dict[str, Any], name_by_field: dict[str, str]) -> dict[str, Any]:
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
    if field not in VERBATIM and (nested := as_json(cell)) is not None:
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
