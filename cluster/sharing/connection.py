"""One process's connection to a broker: a thread that sends, and one that receives."""

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError

from samplepool.cluster.runtime.calls import Actor
from samplepool.cluster.sharing.broker import ABSENT_SECONDS, Message

_BROKER_TIMEOUT_SECONDS = 10 * ABSENT_SECONDS


class Connection:
    """`send` never blocks, and messages keep their order.

    `on_message` runs on the receiving thread. `on_end` runs on each thread when that ends, whether
    the connection was closed or the broker is lost.
    """

    def __init__(
        self,
        broker: Actor,
        address: str,
        *,
        on_message: Callable[[Message], None],
        on_end: Callable[[], None],
    ) -> None:
        self._broker = broker
        self._address = address
        self._on_message = on_message
        self._on_end = on_end
        self._outgoing = SimpleQueue[tuple[str, Message] | None]()  # None asks for the end.
        self._is_open = True
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], name="samplepool-broker", daemon=True)
            for job in (self._send_waiting, self._receive)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, recipient: str, subject: str, number: int = 0, body: object = None) -> None:
        message = Message(sender=self._address, subject=subject, number=number, body=body)
        self._outgoing.put((recipient, message))

    def close(self) -> None:
        """What was sent before goes out first."""
        self._outgoing.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _repeat(self, job: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(RayError):
                while self._is_open and ray.is_initialized():
                    job()
        finally:
            self._is_open = False
            self._outgoing.put(None)
            self._on_end()

    def _send_waiting(self) -> None:
        """All that has piled up goes in one call."""
        taken = [self._outgoing.get()]
        taken += [self._outgoing.get() for _ in range(self._outgoing.qsize())]
        messages = [message for message in taken if message is not None]
        if messages and ray.is_initialized():
            self._await(self._broker.post.remote(messages))
        if len(messages) < len(taken):
            self._is_open = False

    def _receive(self) -> None:
        for message in self._await(self._broker.take.remote(self._address)):
            self._on_message(message)

    def _await(self, reply: Any) -> Any:
        return ray.get(reply, timeout=_BROKER_TIMEOUT_SECONDS)
