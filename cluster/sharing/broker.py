"""How other processes reach a pool, whose front end is no actor: by post, through one that is."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from samplepool.cluster.runtime.calls import Actor

NAMESPACE = "samplepool"
OWNER = "owner"
PROTOCOL = 2  # Raise it when a letter's contents change.
_POLL_SECONDS = 0.5
_ABSENT_SECONDS = 30  # Whoever has not asked for post for this long is taken for dead.


def published() -> dict[str, str]:
    """Each pool's mailbox, and the pool's name. Several may have the same name."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    boxes = sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
    return {box: box.partition("/")[2] for box in boxes}


class Letter(NamedTuple):
    sender: str
    subject: str
    number: int = 0
    body: Any = None


class Mailbox:
    """An actor. It ends with the process that owns the pool."""

    def __init__(self) -> None:
        self._letters: dict[str, list[Letter]] = defaultdict(list)
        self._arrived: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._last_seen: dict[str, float] = {OWNER: time.monotonic()}
        self._dismissed: set[str] = set()

    async def post(self, letters: list[tuple[str, Letter]]) -> None:
        for addressee, letter in letters:
            if addressee not in self._dismissed:
                self._letters[addressee].append(letter)
                self._arrived[addressee].set()

    async def take(self, me: str) -> list[Letter]:
        owner_absent = time.monotonic() - self._last_seen[OWNER] > _ABSENT_SECONDS
        if me in self._dismissed or (me != OWNER and owner_absent):
            return [Letter(OWNER, "dismissed")]
        now = self._last_seen[me] = time.monotonic()
        for client, seen in list(self._last_seen.items()) if me == OWNER else ():
            if now - seen > _ABSENT_SECONDS:
                self._dismissed.add(client)
                for table in (self._letters, self._arrived, self._last_seen):
                    table.pop(client, None)
                await self.post([(OWNER, Letter(client, "leave"))])
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._arrived[me].wait(), _POLL_SECONDS)
        self._arrived[me].clear()
        return self._letters.pop(me, [])


class Post:
    """One process's end. `send` never blocks, and letters keep their order."""

    def __init__(
        self, mailbox: Actor, me: str, deliver: Callable[[Letter], None], lost: Callable[[], None]
    ) -> None:
        self._mailbox, self._me, self._deliver, self._lost = mailbox, me, deliver, lost
        self._outbox = SimpleQueue[tuple[str, Letter] | None]()
        self._open = True
        self._threads = [
            threading.Thread(target=self._run, args=[job], name="samplepool-post", daemon=True)
            for job in (self._send_some, self._receive_some)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, addressee: str, subject: str, number: int = 0, body: object = None) -> None:
        self._outbox.put((addressee, Letter(self._me, subject, number, body)))

    def close(self) -> None:
        """What was sent before goes out first."""
        self._outbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(RayError):
                while self._open and ray.is_initialized():
                    job()
        finally:
            self._open = False
            self._outbox.put(None)
            self._lost()

    def _send_some(self) -> None:
        letters = [self._outbox.get()]
        letters += [self._outbox.get() for _ in range(self._outbox.qsize())]
        if any(letters) and ray.is_initialized():
            self._await(self._mailbox.post.remote(list(filter(None, letters))))
        self._open &= all(letters)

    def _receive_some(self) -> None:
        for letter in self._await(self._mailbox.take.remote(self._me)):
            self._deliver(letter)

    def _await(self, reply: Any) -> Any:
        return ray.get(reply, timeout=10 * _ABSENT_SECONDS)
