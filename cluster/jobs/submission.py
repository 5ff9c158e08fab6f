"""Keep a pool busy with a job's requests, and hand each back as soon as it ends."""

from collections.abc import Generator, Iterable, Iterator
from queue import Empty, SimpleQueue

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs.lines import RequestOrigin
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import RequestState

FinishedRequest = tuple[RequestOrigin, RequestOutput | Exception]

_BATCHES_AHEAD = 3  # Replicas then have work queued while a part is being stored.
_POLL_SECONDS = 0.2


def as_finished(
    pool: PoolClient, requests: Iterable[tuple[RequestOrigin, RequestState | Exception]]
) -> Generator[FinishedRequest | None]:
    """Results come in no order, so that a long request holds up no other.

    While none comes, it yields None a few times a second, so that the caller can save and report.
    """
    max_choices = _BATCHES_AHEAD * pool.info.max_num_seqs * max(len(pool.status().replicas), 1)
    submitted = _SubmittedRequests(pool)
    try:
        for origin, request in requests:
            if isinstance(request, RequestState):
                submitted.add(origin, request)
            else:
                yield origin, request
            yield from submitted.collect(until_at_most=max_choices)
        yield from submitted.collect(until_at_most=0)
    except PoolError:
        # This waits for nothing, and keeps the results that have come already.
        yield from submitted.collect(until_at_most=submitted.choices)
        raise
    finally:
        submitted.abandon()


class _SubmittedRequests:
    """The requests that the pool has been given, and whose results have not been collected."""

    def __init__(self, pool: PoolClient) -> None:
        self.choices = 0  # Of all these requests together.
        self._pool = pool
        self._requests: dict[RequestOrigin, RequestState] = {}
        self._finished = SimpleQueue[FinishedRequest]()

    def add(self, origin: RequestOrigin, request: RequestState) -> None:
        request.listener = lambda result: self._finished.put((origin, result))
        self._pool.submit([request])
        self._requests[origin] = request
        self.choices += len(request.choices)

    def collect(self, until_at_most: int) -> Iterator[FinishedRequest | None]:
        """The results that have come, and more until at most this many choices are left."""
        while self.choices > until_at_most or not self._finished.empty():
            try:
                origin, result = self._finished.get(timeout=_POLL_SECONDS)
            except Empty:
                yield None
            else:
                self.choices -= len(self._requests.pop(origin).choices)
                yield origin, result

    def abandon(self) -> None:
        self._pool.abandon(self._requests.values())
