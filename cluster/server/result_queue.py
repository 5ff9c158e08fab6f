"""Carry results from the replicas' threads to the event loop, without ever making them wait."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import Delivery, RequestState
from samplepool.cluster.server.errors import ApiError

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

    def __init__(self, pool: PoolClient, records: Sequence[RequestState], per_token: int) -> None:
        self.unfinished = len(records)
        self.tokens_received = 0
        self._pool, self._records, self._weight = pool, records, _TOKEN_WEIGHT + per_token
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
            self._pool.submit(self._records, wait=False)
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
        tokens = sum(len(output.token_ids) for output in delivery.outputs)
        self.tokens_received += tokens
        if self._unread is not None:
            self._unread += self._weight * tokens
            if self._unread > MAX_UNREAD:
                problem = "the stream was read too slowly, and too much of it was waiting"
                self._stop(ApiError(408, "slow_reader", problem))

    def _stop(self, error: Exception) -> None:
        self._pool.abandon(self._records)
        self._error, self._results, self._records = error, [], ()
        self._news.set()
