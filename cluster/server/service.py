"""What a server's requests share: the pool, and whether it is loading, serving or draining."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.server.bodies import parse_body
from samplepool.cluster.server.calls import Reader
from samplepool.cluster.server.errors import RETRY_SOON, ApiError
from samplepool.cluster.server.executors import Result, Threads
from samplepool.cluster.server.result_queue import Courier
from samplepool.sampling.errors import InvalidParameterError

_LARGE_BYTES = 2**16
_MOST_FIELDS = 256
_PLAIN = {"type": "text"}
_FEW_VALUES, _MANY_VALUES = 2**9, 2**15


class Service:
    def __init__(self, model_name: str, defaults: Mapping[str, Any]) -> None:
        self.model_name = model_name
        self.draining = False
        self.in_flight = 0
        self._defaults = defaults
        self._reader: Reader | None = None
        self._small = Threads("requests", 4, most_waiting=8192)
        self._large = Threads("large requests", 2, most_waiting=256)
        self._grammars = Threads("grammars", 32, most_waiting=8192)  # They wait for a process.
        self._large_grammars = Threads("large requests", 2, most_waiting=256)
        self._answers, self._large_answers = Threads("answers", 2), Threads("large answers", 2)

    def open(self, pool: PoolClient) -> None:
        # A default that does not suit the model is the operator's mistake, and no client's.
        defaults = pool.sampling_params(**{"max_tokens": None, **self._defaults})
        pool.admit({"prompt_token_ids": [0]}, defaults, "never submitted")
        _ = pool.tokenizer  # A connected pool sends it on first use, which would block the loop.
        self._reader = Reader(pool, self._defaults)

    @property
    def reader(self) -> Reader:
        if self._reader is None:
            raise ApiError(503, "loading", "the model is loading", headers=RETRY_SOON)
        return self._reader

    @property
    def pool(self) -> PoolClient:
        return self.reader.pool

    @functools.cached_property
    def courier(self) -> Courier:
        return Courier()

    @property
    def failure(self) -> str | None:
        """Why the pool will never serve again, unless that is because we are closing it."""
        failure = self.pool.failure if self._reader and not self.draining else None
        return failure.message if failure else None

    def check_open(self) -> None:
        if self.draining:
            problem, headers = "the server is shutting down", RETRY_SOON | {"Connection": "close"}
            raise ApiError(503, "draining", problem, refusal="draining", headers=headers)
        _ = self.reader

    def count_refusal(self, reason: str) -> None:
        if self._reader:
            self.pool.count_refusal(reason)

    def check_model(self, name: object) -> None:
        if name != self.model_name:
            problem = f"model: this server has only {self.model_name!r}"
            raise ApiError(404, "model_not_found", problem, "model", "invalid_request")

    async def read(self, raw: bytes, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Parse a body, and do `work` on it in a thread."""
        is_large = len(raw) > _LARGE_BYTES
        body = await self._large.run(parse_body, raw) if is_large else parse_body(raw)
        if len(body) > _MOST_FIELDS:  # pydantic would describe every one that it does not know.
            raise InvalidParameterError("body", f"has more than {_MOST_FIELDS} fields")
        self.check_model(body.pop("model", self.model_name))
        if "structured_outputs" in body or body.get("response_format", _PLAIN) != _PLAIN:
            threads = self._large_grammars if is_large else self._grammars
        else:
            threads = self._large if is_large else self._small
        return await threads.run(work, body)

    async def write(self, values: int, work: Callable[[bool], bytes]) -> bytes:
        """Shape and encode about this many values. `work` is told whether they are many."""
        if values <= _FEW_VALUES:
            return work(False)
        is_large = values > _MANY_VALUES
        return await (self._large_answers if is_large else self._answers).run(work, is_large)
