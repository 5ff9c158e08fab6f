"""The ways to wait for results. A caller that stops waiting aborts what it had started."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import Protocol

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import Listener, Record

Delivery = RequestOutput | PoolError
Inbox = SimpleQueue[Delivery]


class Engine(Protocol):
    """`engine.Engine`, or a link to one in another process."""

    def submit(self, records: Sequence[Record], wait: bool = True) -> None: ...

    def abandon(self, records: Iterable[Record]) -> None: ...

    def abort(self, request_id: str) -> bool: ...


def in_order(engine: Engine, records: Iterable[Record], window: int) -> Generator[RequestOutput]:
    """A result for each record, with at most `window` under way.

    If `records` raises, the results of the earlier ones still come first.
    """
    started: deque[tuple[Record, Inbox]] = deque()

    def oldest() -> RequestOutput:
        delivery = started[0][1].get()
        started.popleft()
        return _raising(delivery)

    try:
        try:
            for record in records:
                inbox = Inbox()
                record.listener = inbox.put
                engine.submit([record])
                started.append((record, inbox))
                while len(started) >= window or (started and not started[0][1].empty()):
                    yield oldest()
        except Exception:
            while started:
                yield oldest()
            raise
        while started:
            yield oldest()
    finally:
        engine.abandon(record for record, _ in started)


def together(engine: Engine, records: Sequence[Record]) -> list[RequestOutput]:
    inboxes = [Inbox() for _ in records]
    with _running(engine, records, [inbox.put for inbox in inboxes]):
        return [_raising(inbox.get()) for inbox in inboxes]


async def together_async(engine: Engine, records: Sequence[Record]) -> list[RequestOutput]:
    inboxes = [asyncio.Queue[Delivery]() for _ in records]
    with _running(engine, records, [_from_any_thread(inbox) for inbox in inboxes]):
        return [_raising(await inbox.get()) for inbox in inboxes]


def streamed(engine: Engine, record: Record) -> Generator[RequestOutput]:
    inbox, record.streaming = Inbox(), True
    with _running(engine, [record], [inbox.put]):
        while not (chunk := _raising(inbox.get())).finished:
            yield chunk
    yield chunk


async def streamed_async(engine: Engine, record: Record) -> AsyncGenerator[RequestOutput]:
    inbox, record.streaming = asyncio.Queue[Delivery](), True
    with _running(engine, [record], [_from_any_thread(inbox)]):
        while not (chunk := _raising(await inbox.get())).finished:
            yield chunk
    yield chunk


@contextlib.contextmanager
def _running(
    engine: Engine, records: Sequence[Record], listeners: Sequence[Listener]
) -> Generator[None]:
    for record, listener in zip(records, listeners, strict=True):
        record.listener = listener
    try:
        engine.submit(records, wait=not any(record.streaming for record in records))
        yield
    finally:
        engine.abandon(records)


def _from_any_thread(inbox: asyncio.Queue[Delivery]) -> Listener:
    loop = asyncio.get_running_loop()

    def deliver(output: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(inbox.put_nowait, output)

    return deliver


def _raising(delivery: Delivery) -> RequestOutput:
    if isinstance(delivery, PoolError):
        raise delivery
    return delivery
