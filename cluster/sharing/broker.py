"""How other processes reach a pool. The pool is no actor, so messages go through one that is."""

import asyncio
import contextlib
import time
import uuid
from collections import defaultdict
from typing import Any, NamedTuple

import ray

NAMESPACE = "samplepool"
OWNER = "owner"  # The address of the process that runs the pool. A client's is a random one.
PROTOCOL = 6  # Raise it when a message's contents change.
ABSENT_SECONDS = 30  # Whoever has not asked for messages for this long is taken for dead.
_POLL_SECONDS = 0.5


class Message(NamedTuple):
    sender: str
    subject: str
    number: int = 0  # Of the call or the request that it is about.
    body: Any = None


def new_broker_name(pool_name: str) -> str:
    """It shows the protocol, so that a client of another release can tell before it calls."""
    return f"{uuid.uuid4().hex}.{PROTOCOL}/{pool_name}"


def speaks_our_protocol(broker_name: str) -> bool:
    return broker_name.partition("/")[0].endswith(f".{PROTOCOL}")


def published_pools() -> dict[str, str]:
    """Each broker's name, and its pool's. Several pools may have the same name."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    brokers = sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
    return {broker: broker.partition("/")[2] for broker in brokers}


class Broker:
    """An actor that keeps messages until they are taken. It ends with the pool's process."""

    def __init__(self) -> None:
        self._messages: dict[str, list[Message]] = defaultdict(list)  # By recipient.
        self._arrived: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._last_seen: dict[str, float] = {OWNER: time.monotonic()}
        self._disconnected: set[str] = set()

    async def post(self, messages: list[tuple[str, Message]]) -> None:
        """Each message comes with its recipient."""
        for recipient, message in messages:
            if recipient not in self._disconnected:
                self._messages[recipient].append(message)
                self._arrived[recipient].set()

    async def take(self, recipient: str) -> list[Message]:
        """All that has come for `recipient`, after a short wait if that is nothing."""
        now = time.monotonic()
        is_owner_absent = now - self._last_seen[OWNER] > ABSENT_SECONDS
        if recipient in self._disconnected or (recipient != OWNER and is_owner_absent):
            return [Message(OWNER, "disconnected")]
        self._last_seen[recipient] = now
        if recipient == OWNER:
            await self._disconnect_absent_clients(now)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._arrived[recipient].wait(), _POLL_SECONDS)
        self._arrived[recipient].clear()
        return self._messages.pop(recipient, [])

    async def _disconnect_absent_clients(self, now: float) -> None:
        for client, seen in list(self._last_seen.items()):
            if now - seen > ABSENT_SECONDS:
                self._disconnected.add(client)
                for table in (self._messages, self._arrived, self._last_seen):
                    table.pop(client, None)
                await self.post([(OWNER, Message(client, "leave"))])
