"""What a server's requests share: the pool, and whether it is loading, serving or draining."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.limits import MAX_VALUES_PER_REPLICA
from samplepool.cluster.server.calls import CallParser
from samplepool.cluster.server.errors import RETRY_SOON, ApiError
from samplepool.cluster.server.isolation.admission_threads import AdmissionThreads
from samplepool.cluster.server.isolation.executors import BoundedExecutor, Result
from samplepool.cluster.server.isolation.memory import AnswerBudget, MemoryTrimmer
from samplepool.cluster.server.isolation.uploads import Uploads
from samplepool.cluster.server.result_queue import DeliveryBatcher
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.checkpoint import list_briefly

_MAX_VALUES_ON_LOOP = 2**9
_LARGE_ANSWER_VALUES = 2**15


class Service:
    """It exists before its pool does, so that probes are answered while the model loads.

    `defaults` fills in the sampling fields that a request leaves out. Until `open` has been
    called, `pool` and `parser` raise the ApiError that tells a client to try again.
    """

    def __init__(self, model_name: str, defaults: Mapping[str, Any]) -> None:
        self.model_name = model_name
        self.draining = False
        self.in_flight = 0  # HTTP requests, other than probes.
        self.uploads = Uploads()
        self.answer_budget = AnswerBudget(MAX_VALUES_PER_REPLICA)
        self._defaults = dict(defaults)
        # It is for requests that name no model, so that the base model's name means just that.
        self._default_adapter: str | None = self._defaults.pop("lora", None)
        self.default_priority = 0
        self._parser: CallParser | None = None
        self._trimmer: MemoryTrimmer | None = None
        self._admission = AdmissionThreads()
        self._answers = BoundedExecutor("answers", threads=2)
        self._large_answers = BoundedExecutor("large answers", threads=2, is_heavy=True)

    def open(self, pool: PoolClient, front_ends: int = 1) -> None:
        """Start to serve, as one of so many `front_ends` that share a machine's memory.

        Raises InvalidParameterError if a default does not suit the model.
        """
        defaults = pool.sampling_params(**{"max_tokens": None, **self._defaults})
        defaults = defaults.model_copy(update={"lora": self._default_adapter})
        pool.admit({"prompt_token_ids": [0]}, defaults, "never submitted")
        self.default_priority = defaults.priority
        self.answer_budget.capacity *= max(len(pool.last_status().replicas), 1)
        self.answer_budget.capacity //= front_ends
        self._trimmer = MemoryTrimmer(
            is_idle=lambda: not self.in_flight,
            holds_much=self._holds_much,
            drop_caches=self._drop_caches,
        )
        self._parser = CallParser(pool, self._defaults)

    @property
    def parser(self) -> CallParser:
        if self._parser is None:
            raise ApiError(503, "loading", "the model is loading", headers=RETRY_SOON)
        return self._parser

    @property
    def pool(self) -> PoolClient:
        return self.parser.pool

    @functools.cached_property
    def batcher(self) -> DeliveryBatcher:
        return DeliveryBatcher()

    @property
    def failure(self) -> str | None:
        """Why the pool will never serve again, unless that is because we are closing it."""
        failure = self.pool.failure if self._parser and not self.draining else None
        return failure.message if failure else None

    def check_open(self) -> None:
        """Raises ApiError while the server drains or loads."""
        if self.draining:
            problem = "the server is shutting down"
            headers = RETRY_SOON | {"Connection": "close"}
            raise ApiError(503, "draining", problem, refusal="draining", headers=headers)
        _ = self.parser

    def end_request(self) -> None:
        self.in_flight -= 1
        if self._trimmer:
            self._trimmer.check_soon()

    def count_refusal(self, reason: str) -> None:
        if self._parser:
            self.pool.count_refusal(reason)

    def adapters(self) -> list[str]:
        """Their names. It asks the pool, which has other clients, so keep it off the loop."""
        return [name for name in self.pool.last_status().loras if name != self.model_name]

    def adapter_of(self, model: object) -> str | None:
        """None for the base model. Raises ApiError for an unknown one. Keep it off the loop."""
        return None if model == self.model_name else self.require_adapter(model, "model")

    def require_adapter(self, name: object, field: str) -> str:
        adapters = self.adapters()
        if name in adapters:
            return str(name)
        known = [self.model_name, *adapters] if field == "model" else adapters
        problem = f"this server has only {list_briefly(list(map(repr, known)))}"
        message = f"{field}: {problem if known else 'no adapter is loaded'}"
        raise ApiError(404, "model_not_found", message, param=field, refusal="invalid_request")

    async def run_on_body(self, raw: bytes, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Parse a body, check its model's name, and do `work` on the other fields in a thread.

        If the model is an adapter, `work` finds it in the field `lora`.
        """

        def check_and_work(body: dict[str, Any]) -> Result:
            if adapter := self._take_adapter(body):
                body["lora"] = adapter
            return work(body)

        return await self._admission.run(raw, check_and_work)

    async def run_encoder(self, values: int, encoder: Callable[[bool], bytes]) -> bytes:
        """Call `encoder(is_large)`, in a thread unless the JSON `values` that it writes are few."""
        if values <= _MAX_VALUES_ON_LOOP:
            return encoder(False)
        is_large = values > _LARGE_ANSWER_VALUES
        executor = self._large_answers if is_large else self._answers
        return await executor.run(encoder, is_large)

    def _take_adapter(self, body: dict[str, Any]) -> str | None:
        """A body names an adapter as its `model`, or in the sampling field `lora`."""
        model = body.pop("model", None)
        adapter = None if model is None else self.adapter_of(model)
        if "lora" not in body:
            return self._default_adapter if model is None else adapter
        if adapter not in (None, body["lora"]):
            raise InvalidParameterError("lora", f"differs from the model, which is {adapter!r}")
        return self.require_adapter(body.pop("lora"), "lora")

    def _drop_caches(self) -> None:
        if tokenizer := self.pool.tokenizer:
            tokenizer.pieces.clear()  # Each is decoded again on its next use.

    def _holds_much(self) -> bool:
        return self._admission.has_large_work or self.answer_budget.reserved > 0
