"""Carry results from the replicas' threads to the event loop, without ever making them wait."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import Record
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.waiting import Delivery, Engine

Numbered = tuple[int, RequestOutput]  # With its prompt's place in the request.

MAX_UNREAD = 2**18  # Logprobs and the like. A bare token takes as much memory as four of them.
_TOKEN_WEIGHT = 4


class Courier:
    """Wakes the loop once for all of a step's results. Each waking costs two system calls."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bag: deque[tuple[Inbox, int, Delivery]] = deque()
        self._called = False

    def post(self, inbox: "Inbox", number: int, delivery: Delivery) -> None:
        self._bag.append((inbox, number, delivery))
        if not self._called:
            self._called = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._called = False  # First, so that nothing posted from now on is overlooked.
        while self._bag:
            inbox, number, delivery = self._bag.popleft()
            inbox.put(number, delivery)


class Inbox:
    """The results of one HTTP request. `per_token` is how many values each token brings along."""

    def __init__(self, engine: Engine, records: Sequence[Record], per_token: int) -> None:
        self.unfinished = len(records)
        self._engine, self._records, self._weight = engine, records, _TOKEN_WEIGHT + per_token
        self._results: list[Numbered] = []
        self._error: Exception | None = None
        self._unread: int | None = None  # What has come during the present write.
        self._news = asyncio.Event()

    @contextlib.contextmanager
    def running(self, courier: Courier) -> Iterator[None]:
        """Leaving aborts these very records, and not those of a client that chose the same id."""
        for number, record in enumerate(self._records):
            record.listener = partial(courier.post, self, number)
        try:
            self._engine.submit(self._records, wait=False)
            yield
        finally:
            self._stop(PoolError("the request has ended"))

    async def take(self) -> list[Numbered]:
        """All that has come since the last call."""
        self._unread = None
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        results, self._results = self._results, []
        self.unfinished -= sum(result.finished for _, result in results)
        return results

    def wait_for_reader(self) -> None:
        """Until the next `take`, whatever comes piles up because the client is not reading."""
        self._unread = 0

    def put(self, number: int, delivery: Delivery) -> None:
        if self._error:
            return
        if isinstance(delivery, PoolError):
            self._stop(delivery)
            return
        self._results.append((number, delivery))
        self._news.set()
        if self._unread is not None:
            self._unread += self._weight * sum(len(x.token_ids) for x in delivery.outputs)
            if self._unread > MAX_UNREAD:
                problem = "the stream was read too slowly, and too much of it was waiting"
                self._stop(ApiError(408, "slow_reader", problem))

    def _stop(self, error: Exception) -> None:
        self._engine.abandon(self._records)
        self._error, self._results, self._records = error, [], ()
        self._news.set()
