"""The one interface to a running pool. `Pool`, the server, jobs and benchmarks use nothing else.

local_client.py meets it for a pool in this process, and sharing/connected_client.py for a pool in
another one.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from samplepool.cluster.model.identity import ModelIdentity
from samplepool.cluster.model.prompts import AnyPrompt
from samplepool.cluster.model.served import InFlight, VersionName
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import PoolStatus, RequestError
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class PoolInfo:
    """What is settled once a pool has started."""

    model: str
    served_name: str = ""  # What a server's clients and the metrics call the model.
    vocab_size: int
    max_model_len: int
    max_num_seqs: int  # The most rows in a step of any one replica.


class PoolClient(Protocol):
    """Any thread may call any method.

    To run a request, `admit` it, set its `listener`, and `submit` it. waiting.py does that for a
    caller who only wants the results.
    """

    info: PoolInfo

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a model that takes and gives token ids only."""

    @property
    def failure(self) -> RequestError | None:
        """Why this client will never serve again, once that is so."""

    def connector(self) -> Callable[[], "PoolClient"]:
        """A function that can be pickled, and gives another process a client of this pool."""

    def identity(self) -> ModelIdentity:
        """All about the model that decides a response."""

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        """These fields, over the model's own defaults."""

    def admit(
        self,
        prompt: AnyPrompt,
        params: object,
        request_id: str | None,
        arrived: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> RequestState:
        """Check a request, tokenize it and give it a seed. Raises InvalidParameterError.

        `arrived` is the time.perf_counter() of a request that came some time before this call.
        Once `cancelled` is set, a slow check may end early with AdmissionCancelledError.
        """

    def submit(self, requests: Sequence[RequestState], wait: bool = True) -> Future[None] | None:
        """Queue admitted requests. It never blocks, so an event loop may call it.

        If the queue is full, `wait` keeps them until it has room; otherwise they are all refused.
        A refusal is a PoolError, which is either raised or handed to each request's listener.
        If that may happen later, it returns a future which is done once it can happen no more.
        """

    def abandon(self, requests: Iterable[RequestState]) -> None:
        """Abort those that are unfinished, soon. It takes no lock, so a finalizer may call it."""

    def abort(self, request_id: str) -> bool:
        """End the requests that have this id. Returns whether there were any."""

    def status(self) -> PoolStatus: ...

    def last_status(self) -> PoolStatus:
        """`status`, or while a pool in another process restarts, the last one that it gave."""

    def scale(self, replicas: int, wait: bool, group: str | None) -> None: ...

    def set_paused(self, paused: bool, in_flight: InFlight = "continue") -> None:
        """Returns when every shard has acknowledged the change, as the next six do. See `Pool`."""

    def update_weights(
        self, source: Any, version: VersionName, in_flight: InFlight, complete: bool
    ) -> str: ...

    def set_weight_version(self, version: str) -> None:
        """Give the current weights another name."""

    def load_lora(self, name: str, source: Any, config: Any, version: str | None) -> str: ...

    def unload_lora(self, name: str) -> None: ...

    def sleep(self, level: int) -> None: ...

    def wake_up(self, tags: Sequence[str] | None) -> None: ...

    def reset_prefix_cache(self) -> None:
        """Returns when every shard has acknowledged the change."""

    def call_resident(self, kind: type, settings: object, method: str, *arguments: object) -> Any:
        """Call the one object of this `kind` that all front ends share, in the pool's process.

        The first call makes it as `kind(pool, settings)`, and the pool calls its `close`.
        """

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        """The page for Prometheus and its content type, given an HTTP Accept header."""

    def count_refusal(self, reason: str) -> None:
        """Count a request that was turned away before it reached the pool. It never blocks."""

    def observe_job(self, expected: int, done: int, failed: int) -> None:
        """Show a job's progress in the metrics. It never blocks."""

    def shut_down(self) -> None:
        """End the pool itself. Raises InvalidParameterError if only its maker may."""

    def close(self) -> None: ...
