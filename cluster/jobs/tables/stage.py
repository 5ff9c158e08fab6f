"""What each actor of the Ray Data stage does with a batch. A row means what it does in a job."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs.columns import match_columns
from samplepool.cluster.jobs.job import transient_cause
from samplepool.cluster.jobs.lines import take_custom_id
from samplepool.cluster.jobs.parquet_files import import_arrow, record_fields
from samplepool.cluster.jobs.reading import Reading
from samplepool.cluster.jobs.requests import with_seed
from samplepool.cluster.jobs.submission import as_finished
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
                if isinstance(result, InvalidParameterError):
                    answers[index] = [AnswerRow(error=str(result))]
                elif cause := transient_cause(result):  # It is not the row's fault.
                    raise PoolError(cause)
                else:
                    answers[index] = rows_of_result(result)
        in_order = [answers[index] for index in range(len(table))]
        return with_answers(table, in_order, self._added_columns(table, columns))

    def _requests(
        self, table: Any, columns: dict[str, str]
    ) -> Iterator[tuple[int, RequestState | InvalidParameterError]]:
        needs_whole_rows = self._params.seed is None
        records = (table if needs_whole_rows else table.select(list(columns.values()))).to_pylist()
        defaults = dict(self._params)
        del defaults["answer_format"]
        for index, record in enumerate(records):
            try:
                yield index, self._admit(record, columns, defaults)
            except InvalidParameterError as error:
                yield index, error

    def _admit(
        self, record: dict[str, Any], columns: dict[str, str], defaults: dict[str, Any]
    ) -> RequestState:
        fields = record_fields(record, columns)
        has_id = fields.get("custom_id") is not None
        custom_id = take_custom_id(fields, 0)
        key = custom_id if has_id else _digest(record)
        request = with_seed(read_request(fields, defaults), self._seed, key)
        return request.admit(self._pool, key)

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


def _digest(record: dict[str, Any]) -> str:
    """It decides the seed of a row without an id, and so must not change."""
    filled = {name: value for name, value in record.items() if value is not None}
    return hashlib.sha256(json.dumps(filled, sort_keys=True, default=str).encode()).hexdigest()
