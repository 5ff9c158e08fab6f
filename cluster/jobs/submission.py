"""Keep a pool busy with a job's requests, and hand each back as soon as it ends."""

from collections.abc import Generator, Hashable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from samplepool.cluster import limits
from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import RequestState, new_call

Origin = TypeVar("Origin", bound=Hashable)  # What the caller knows a request by.
Settled = TypeVar("Settled")  # What stands in place of a request that need not run.
FinishedRequest = tuple[Origin, RequestOutput | PoolError]

_BATCHES_AHEAD = 3  # Replicas then have work queued while a part is being stored.
_POLL_SECONDS = 0.2
_TRANSIENT_CODES = ("pool_closed", "no_weights")


def transient_cause(result: RequestOutput) -> str | None:
    """Why the request has no answer, if another run could give it one."""
    if error := result.error:
        return error.message if error.retryable or error.code in _TRANSIENT_CODES else None
    if any(output.finish_reason == "abort" for output in result.outputs):
        return "it was aborted"
    return None


def as_finished(
    pool: PoolClient, requests: Iterable[tuple[Origin, RequestState | Settled]]
) -> Generator[tuple[Origin, RequestOutput | PoolError | Settled] | None]:
    """Results come in no order, so that a long request holds up no other.

    While none comes, it yields None a few times a second, so that the caller can save and report.
    """
    replicas = max(len(pool.last_status().replicas), 1)
    max_choices = _BATCHES_AHEAD * pool.info.max_num_seqs * replicas
    max_values = limits.MAX_VALUES_PER_REPLICA * replicas
    submitted = _SubmittedRequests[Origin](pool)
    try:
        for origin, request in requests:
            if isinstance(request, RequestState):
                room = max(max_values - _expected_memory(request), 0)
                yield from submitted.collect(max_choices, max_values=room)
                submitted.add(origin, request)
            else:
                yield origin, request
            yield from submitted.collect(max_choices, submitted.values)
        yield from submitted.collect(max_choices=0, max_values=0)
    except PoolError:
        # This waits for nothing, and keeps the results that have come already.
        yield from submitted.collect(submitted.choices, submitted.values)
        raise
    finally:
        submitted.abandon()


def _expected_memory(request: RequestState) -> int:
    """In values. Each line has params of its own, so their lists count too."""
    params = request.params
    words = (request.shard_params or params).bad_words_token_ids
    listed_ids = len(params.allowed_token_ids or ()) + sum(map(len, words))
    in_params = len(params.logit_bias or ()) + listed_ids // limits.IDS_PER_VALUE
    return in_params + request.expected_memory


class _SubmittedRequests(Generic[Origin]):
    """The requests that the pool has been given, and whose results have not been collected."""

    def __init__(self, pool: PoolClient) -> None:
        # These two are of all the requests together.
        self.choices = 0
        self.values = 0
        self._pool = pool
        self._call = new_call()
        self._requests: dict[Origin, RequestState] = {}
        self._finished = SimpleQueue[FinishedRequest[Origin]]()

    def add(self, origin: Origin, request: RequestState) -> None:
        request.listener = lambda result: self._finished.put((origin, result))
        request.call = self._call
        self._pool.submit([request])
        self._requests[origin] = request
        self.choices += len(request.choices)
        self.values += _expected_memory(request)

    def collect(
        self, max_choices: int, max_values: int
    ) -> Iterator[FinishedRequest[Origin] | None]:
        """The results that have come, and more until the rest are within both bounds."""
        while self.choices > max_choices or self.values > max_values or not self._finished.empty():
            try:
                origin, result = self._finished.get(timeout=_POLL_SECONDS)
            except Empty:
                yield None
            else:
                self._forget(origin)
                yield origin, result

    def abandon(self) -> None:
        self._pool.abandon(self._requests.values())

    def _forget(self, origin: Origin) -> None:
        request = self._requests.pop(origin)
        self.choices -= len(request.choices)
        self.values -= _expected_memory(request)
