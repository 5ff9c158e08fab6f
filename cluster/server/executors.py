"""Threads for work that must stay off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from samplepool.cluster.server.errors import overloaded

Result = TypeVar("Result")


class BoundedExecutor:
    """Threads for one kind of work, so that it delays no other kind. Only the loop may call it.

    `what` names the work in the 429 that `run` raises when `max_pending` calls are unfinished.
    """

    def __init__(self, what: str, threads: int, max_pending: int | None = None) -> None:
        self._what = what
        self._max_pending = max_pending
        self._pending = 0
        self._executor = ThreadPoolExecutor(threads, "samplepool-server")

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Work that is cancelled while it waits for a thread never starts."""
        if self._pending == self._max_pending:
            problem = f"the server is busy: {self._pending} {self._what} are waiting to be read"
            raise overloaded(problem, refusal="queue_full")
        self._pending += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(work, *arguments))
        finally:
            self._pending -= 1
