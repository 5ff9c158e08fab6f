"""Bound the memory of the answers under way, and give freed memory back to the system."""

import asyncio
import contextlib
import gc
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable

import psutil

from samplepool.cluster.limits import MAX_WAITING_ANSWERS, SMALL_ANSWER_VALUES
from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.errors import overloaded, rate_limited
from samplepool.workers.host_memory import GLIBC, trim_heap

_CHECK_SECONDS = 1.0
_GROWTH_BYTES = 16 << 20  # Less is not worth a collection.
_MUCH_GROWTH_BYTES = 64 << 20  # Less is not worth filling the caches again.
_REST_FACTOR = 50  # A collection holds the GIL, so while others are served they are this rare.
_M_TRIM_THRESHOLD = -1  # These two are mallopt's options, from malloc.h.
_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK_BYTES = 1 << 20


class AnswerBudget:
    """Large answers take turns: tenants in rotation, and each one's in the order of arrival.

    Only the loop may use it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # In values, as limits.py counts them.
        self.reserved = 0
        self._waiting = Counter[Tenant | None]()
        self._first_of_tenant = defaultdict[Tenant | None, asyncio.Lock](asyncio.Lock)
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def reserve(self, values: int, tenant: Tenant | None) -> AsyncIterator[None]:
        """Wait for room. An answer of any size may run alone. Raises ApiError if many wait."""
        if values <= SMALL_ANSWER_VALUES:
            yield
            return
        await self._wait_for_room(values, tenant)
        self.reserved += values
        try:
            yield
        finally:
            self.reserved -= values
            self._freed.set()

    async def _wait_for_room(self, values: int, tenant: Tenant | None) -> None:
        waiting = self._waiting[tenant]
        # The pool checks a tenant's limit too, but it has not seen those that wait here.
        if tenant and waiting == tenant.max_calls:
            raise rate_limited(tenant.refusal(), refusal="tenant_limit")
        if waiting == MAX_WAITING_ANSWERS:
            problem = f"the server is busy: {waiting} large answers are waiting to start"
            raise overloaded(problem, refusal="queue_full")
        self._waiting[tenant] += 1
        try:
            async with self._first_of_tenant[tenant], self._first_in_line:
                while self.reserved and self.reserved + values > self.capacity:
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self._waiting[tenant] -= 1


class MemoryTrimmer:
    """Once requests have ended, it returns what they made the process grow by.

    Neither Python nor malloc would. A request's objects refer to each other, and wait for a full
    collection that a quiet server never runs, and malloc keeps free pages for each thread.
    `holds_much` tells whether large requests are under way, whose objects a collection would walk.
    `drop_caches` empties those that have objects from all over the memory that was freed.
    """

    def __init__(
        self,
        is_idle: Callable[[], bool],
        holds_much: Callable[[], bool],
        drop_caches: Callable[[], None],
    ) -> None:
        self._is_idle = is_idle
        self._holds_much = holds_much
        self._drop_caches = drop_caches
        self._process = psutil.Process()
        self._floor = self._resident_bytes()
        self._trimmed_while_busy = False
        self._rest_until = 0.0
        self._check: asyncio.Task[None] | None = None
        if GLIBC:
            # By default both thresholds rise with the largest block that was ever freed. Each
            # thread then keeps up to 64 MiB, which not even malloc_trim returns.
            GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
            GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)

    def check_soon(self) -> None:
        """Call it on the loop when a request has ended."""
        if self._check is None:
            self._check = asyncio.create_task(self._trim_if_grown())

    async def _trim_if_grown(self) -> None:
        await asyncio.sleep(_CHECK_SECONDS)
        while self._holds_much() or (time.monotonic() < self._rest_until and not self._is_idle()):
            await asyncio.sleep(_CHECK_SECONDS)
        self._check = None
        is_idle = self._is_idle()
        resident = self._resident_bytes()
        self._floor = min(self._floor, resident)
        if resident > self._floor + _GROWTH_BYTES or (is_idle and self._trimmed_while_busy):
            self._trimmed_while_busy = not is_idle
            await asyncio.to_thread(self._trim)

    def _trim(self) -> None:
        started = time.thread_time()
        if self._resident_bytes() > self._floor + _MUCH_GROWTH_BYTES:
            self._drop_caches()
        gc.collect()
        # Python returns small objects' memory in arenas of a MiB, and one object keeps its arena.
        # This cache has names of attributes from all over them.
        sys._clear_type_cache()
        trim_heap()
        self._floor = self._resident_bytes()
        self._rest_until = time.monotonic() + _REST_FACTOR * (time.thread_time() - started)

    def _resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)
