"""Work that must stay off the event loop. Each kind has threads of its own, and delays no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from samplepool.cluster.server.errors import overloaded

Result = TypeVar("Result")


class Threads:
    def __init__(self, what: str, count: int, most_waiting: int | None = None) -> None:
        self._what, self._most_waiting, self._waiting = what, most_waiting, 0
        self._executor = ThreadPoolExecutor(count, "samplepool-server")

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Work that is cancelled while it waits for a thread never starts."""
        if self._waiting == self._most_waiting:
            problem = f"the server is busy: {self._waiting} {self._what} are waiting to be read"
            raise overloaded(problem, refusal="queue_full")
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(work, *arguments))
        finally:
            self._waiting -= 1
