"""Carry results from the replicas' threads to the event loop, without ever making them wait."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.limits import MAX_UNREAD_VALUES, MAX_UNSENT_VALUES
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import Delivery, RequestState
from samplepool.cluster.server.errors import ApiError

NumberedResult = tuple[int, RequestOutput]  # The number is its prompt's place in the call.

_VALUES_PER_BARE_TOKEN = 4  # By the memory that they take.


class DeliveryBatcher:
    """Wakes the loop once for all of a step's results, since each waking costs two system calls.

    It must be made on the loop. Any thread may call `post`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending: deque[tuple[Callable[[int, Delivery], None], int, Delivery]] = deque()
        self._flush_scheduled = False

    def post(self, put: Callable[[int, Delivery], None], number: int, delivery: Delivery) -> None:
        """Have the loop call `put(number, delivery)`."""
        self._pending.append((put, number, delivery))
        if not self._flush_scheduled:
            self._flush_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        self._flush_scheduled = False  # First, so that nothing posted from here on is overlooked.
        while self._pending:
            put, number, delivery = self._pending.popleft()
            put(number, delivery)


class ResultQueue:
    """The results of one HTTP request, which has a state for each prompt. It lives on the loop."""

    def __init__(
        self, pool: PoolClient, states: Sequence[RequestState], values_per_token: int
    ) -> None:
        self.unfinished = len(states)
        self._pool = pool
        self._states = states
        self._values_per_token = _VALUES_PER_BARE_TOKEN + values_per_token
        self._results: list[NumberedResult] = []
        self._error: Exception | None = None
        self._unread_values: int | None = None  # None unless a write to the client is under way.
        self._unsent_values = 0  # Of a stream's results, since the last `take`.
        self._changed = asyncio.Event()
        self._submitted: Future[None] | None = None

    @contextlib.contextmanager
    def running(self, batcher: DeliveryBatcher) -> Iterator[None]:
        """Submit the requests. Leaving aborts them, but not another client's of the same id."""
        for number, state in enumerate(self._states):
            state.listener = partial(batcher.post, self._put, number)
        try:
            self._submitted = self._pool.submit(self._states, wait=False)
            yield
        finally:
            self._stop(PoolError("the request has ended"))

    async def wait_until_queued(self) -> None:
        """Raises PoolError if a pool in another process refuses the requests."""
        if self._submitted:
            await asyncio.wrap_future(self._submitted)
            await asyncio.sleep(0)  # A refusal is posted before that, but may not have been put.
        if self._error:
            raise self._error

    async def take(self) -> list[NumberedResult]:
        """Wait for results, and return all that have come since the last call.

        Raises PoolError if the pool refused a request, and ApiError if the client read too slowly.
        """
        self._unread_values = None
        await self._changed.wait()
        self._changed.clear()
        if self._error:
            raise self._error
        results = self._results
        self._results = []
        self._unsent_values = 0
        self.unfinished -= sum(result.finished for _, result in results)
        return results

    def start_counting_unread(self) -> None:
        """Call it before a write. What comes until the next `take` waits for the client to read."""
        self._unread_values = 0

    def _put(self, number: int, delivery: Delivery) -> None:
        if self._error:
            return
        if isinstance(delivery, PoolError):
            self._stop(delivery)
            return
        self._results.append((number, delivery))
        self._changed.set()
        if self._states[number].streaming:
            tokens = sum(len(output.token_ids) for output in delivery.outputs)
            self._count_waiting(self._values_per_token * tokens)

    def _count_waiting(self, values: int) -> None:
        """Even for a quick client, many logprobs can be made faster than they are encoded."""
        self._unsent_values += values
        if self._unread_values is not None:
            self._unread_values += values
        if (self._unread_values or 0) > MAX_UNREAD_VALUES:
            problem = "the stream was read too slowly, and too much of it was waiting"
            self._stop(ApiError(408, "slow_reader", problem))
        elif self._unsent_values > MAX_UNSENT_VALUES:
            problem = "the stream was made faster than it could be sent; ask for fewer logprobs"
            self._stop(ApiError(400, "too_large", problem))

    def _stop(self, error: Exception) -> None:
        self._pool.abandon(self._states)
        self._error = error
        self._results = []
        self._states = ()
        self._changed.set()
