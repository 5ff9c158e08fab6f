"""Keep a pool busy with a job's requests, and hand each back as soon as it ends."""

from collections.abc import Generator, Iterable, Iterator
from queue import Empty, SimpleQueue

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs.lines import Line
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import RequestState

Landing = tuple[Line, RequestOutput | Exception]

_BATCHES_AHEAD = 3  # Replicas have work queued while a part is being stored.
_TICK_SECONDS = 0.2


def as_finished(
    pool: PoolClient, requests: Iterable[tuple[Line, RequestState | Exception]]
) -> Generator[Landing | None]:
    """In no order, so that a long request holds up no other. None marks a quiet moment."""
    window = _BATCHES_AHEAD * pool.info.max_num_seqs * max(len(pool.status().replicas), 1)
    inbox = SimpleQueue[Landing]()
    flying: dict[Line, RequestState] = {}
    choices = 0

    def land(until_at_most: int) -> Iterator[Landing | None]:
        nonlocal choices
        while choices > until_at_most or not inbox.empty():
            try:
                line, result = inbox.get(timeout=_TICK_SECONDS)
            except Empty:
                yield None
            else:
                choices -= len(flying.pop(line).choices)
                yield line, result

    def launch(line: Line, record: RequestState) -> None:
        nonlocal choices
        record.listener = lambda result: inbox.put((line, result))
        pool.submit([record])
        flying[line] = record
        choices += len(record.choices)

    try:
        for line, request in requests:
            if isinstance(request, RequestState):
                launch(line, request)
            else:
                yield line, request
            yield from land(until_at_most=window)
        yield from land(until_at_most=0)
    except PoolError:
        yield from land(until_at_most=choices)  # What has ended already is worth keeping.
        raise
    finally:
        pool.abandon(flying.values())
