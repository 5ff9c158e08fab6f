"""Threads for work that must stay off the event loop."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from samplepool.cluster.server.errors import overloaded

Result = TypeVar("Result")

_QUICK_SWITCH_SECONDS = 0.0002


class _QuickSwitching:
    """Python lets a busy thread keep the GIL for 5 ms, and a token needs it several times.

    Switching more often costs throughput, so we do that only while heavy work is running.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._usual_seconds = sys.getswitchinterval()

    @contextlib.contextmanager
    def during_work(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._running += change
            sys.setswitchinterval(_QUICK_SWITCH_SECONDS if self._running else self._usual_seconds)


_QUICK_SWITCHING = _QuickSwitching()


class BoundedExecutor:
    """Threads for one kind of work, so that it delays no other kind. Only the loop may call it.

    `what` names the work in the 429 that `run` raises when `max_pending` calls are unfinished.
    Work `is_heavy` if it may keep the interpreter busy for longer than a step takes.
    """

    def __init__(
        self, what: str, threads: int, max_pending: int | None = None, is_heavy: bool = False
    ) -> None:
        self.is_heavy = is_heavy
        self.pending = 0
        self._what = what
        self._max_pending = max_pending
        self._executor = ThreadPoolExecutor(threads, "samplepool-server")

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Work that is cancelled while it waits for a thread never starts."""
        if self.pending == self._max_pending:
            problem = f"the server is busy: {self.pending} {self._what} are waiting to be read"
            raise overloaded(problem, refusal="queue_full")
        # The executor keeps a cancelled call in its queue until a thread is free. By way of this
        # list, the call lets go of its arguments sooner, among which is a request's body.
        call = [partial(work, *arguments)]
        self.pending += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(self._perform, call))
        finally:
            self.pending -= 1
            call.clear()

    def _perform(self, call: Sequence[Callable[[], Result]]) -> Result:
        with _QUICK_SWITCHING.during_work() if self.is_heavy else contextlib.nullcontext():
            return call[0]()
