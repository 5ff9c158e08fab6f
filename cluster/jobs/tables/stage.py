"""What each actor of the Ray Data stage does with a batch. A row means what it does in a job."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs.inputs.columns import match_columns
from samplepool.cluster.jobs.inputs.parquet_files import import_arrow, record_fields
from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.cluster.jobs.lines import take_custom_id
from samplepool.cluster.jobs.requests import with_seed
from samplepool.cluster.jobs.submission import as_finished, transient_cause
from samplepool.cluster.jobs.tables.answers import AnswerRow, answer_columns, rows_of_result
from samplepool.cluster.jobs.tables.output_table import with_answers
from samplepool.cluster.openai.requests import read_request
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

BATCHES_AT_ONCE = 4  # The pool then stays full while the slowest rows of one batch end.


class SamplingStage:
    """Each is a front end of the pool. A row without a seed derives its own from `seed`."""

    def __init__(
        self,
        connect: Callable[[], PoolClient],
        prompt_column: str,
        params: SamplingParams | None,
        seed: int,
    ) -> None:
        self._pool = connect()
        self._prompt_column = None if prompt_column == "prompt" else prompt_column
        self._seed = seed
        # As in `Pool.generate`, params stand as they are, and none means the model's defaults.
        self._params = params or self._pool.sampling_params()
        self._threads = ThreadPoolExecutor(BATCHES_AT_ONCE, "samplepool-stage")

    async def __call__(self, batch: Any) -> Any:
        """Ray Data runs the batches of one block side by side only for a coroutine."""
        return await asyncio.wrap_future(self._threads.submit(self._answer, batch))

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()

    def _answer(self, table: Any) -> Any:
        names = table.column_names
        found = match_columns(names, self._prompt_column, Reading())
        if not found:
            problem = f"the data set has no column {self._prompt_column or 'prompt'!r}"
            raise InvalidParameterError("prompt_column", f"{problem}, only {', '.join(names)}")
        columns = {field: names[index] for field, index in found.items()}
        answers: dict[int, list[AnswerRow]] = {}
        with closing(as_finished(self._pool, self._requests(table, columns))) as results:
            for index, result in filter(None, results):
                if isinstance(result, PoolError):
                    raise result
                if isinstance(result, Exception):
                    is_named = isinstance(result, InvalidParameterError)
                    answers[index] = [
                        AnswerRow(error=str(result) if is_named else repr(result)[:500])
                    ]
                elif cause := transient_cause(result):  # It is not the row's fault.
                    raise PoolError(cause)
                else:
                    answers[index] = rows_of_result(result)
        in_order = [answers[index] for index in range(len(table))]
        return with_answers(table, in_order, self._added_columns(table, columns))

    def _requests(
        self, table: Any, columns: dict[str, str]
    ) -> Iterator[tuple[int, RequestState | Exception]]:
        defaults = dict(self._params)
        del defaults["answer_format"]
        used = table.select(list(columns.values()))
        for index in range(len(table)):
            try:
                yield (
                    index,
                    self._admit(table.slice(index, 1), used.slice(index, 1), columns, defaults),
                )
            except (PoolError, OSError, MemoryError):
                raise
            except Exception as error:  # Such as a cell that Python cannot hold.
                yield index, error

    def _admit(
        self, row: Any, used: Any, columns: dict[str, str], defaults: dict[str, Any]
    ) -> RequestState:
        fields = record_fields(used.to_pylist()[0], columns)
        has_id = fields.get("custom_id") is not None
        key = take_custom_id(fields, 0)
        request = read_request(fields, defaults)
        if not has_id and request.fields.get("seed") in (None, -1):
            key = _digest(row)
        return with_seed(request, self._seed, key).admit(self._pool, key if has_id else None)

    def _added_columns(self, table: Any, columns: dict[str, str]) -> list[str]:
        """They follow the schema alone, so that every block has the same."""
        types = import_arrow("dataset").types
        prompts = table.schema.field(columns.get("prompt") or columns["messages"]).type
        has_chats = "messages" in columns or types.is_struct(
            getattr(prompts, "value_type", prompts)
        )
        tokenizer = self._pool.tokenizer
        wanted = {
            "generated_reasoning": has_chats and tokenizer and tokenizer.formats.reasoning,
            "generated_tool_calls": "tools" in columns,
            "generated_logprobs": "logprobs" in columns or self._params.num_logprobs is not None,
        }
        return answer_columns([name for name, is_wanted in wanted.items() if is_wanted])


def _digest(row: Any) -> str:
    """It decides the seed of a row without an id, and so must not change."""
    cells = {name: _cell_of(row[name][0]) for name in row.column_names}
    return hashlib.sha256(json.dumps(_canonical(cells), sort_keys=True).encode()).hexdigest()


def _cell_of(scalar: Any) -> Any:
    """One that Python cannot hold, such as a date past the year 9999, is left out."""
    with suppress(ValueError, OverflowError):
        return scalar.as_py()
    return None


def _canonical(value: Any) -> Any:
    """The same whatever its neighbours are, for which Arrow pads structs and widens integers."""
    match value:
        case dict():
            items = ((str(name), _canonical(item)) for name, item in value.items())
            return {name: item for name, item in items if item is not None}
        case list() | tuple():
            return list(map(_canonical, value))
        case np.ndarray():
            return _canonical(value.tolist())
        case float() if value.is_integer():
            return int(value)
        case None | str() | int() | float():
            return value
        case bytes():
            return hashlib.sha256(value).hexdigest()
        case Decimal():
            return str(value.normalize())
        case date() | time() | timedelta() | UUID():
            return str(value)
    return None  # Another object's text may hold its address in memory.
