"""Submit requests and wait for their results. A caller that stops waiting aborts its requests."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from queue import SimpleQueue

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import Delivery, Listener, RequestState, new_call


def run_all(client: PoolClient, requests: Sequence[RequestState]) -> list[RequestOutput]:
    """A result for each request, in order."""
    queues = [SimpleQueue[Delivery]() for _ in requests]
    with _submitted(client, requests, [queue.put for queue in queues]):
        return [_output_of(queue.get()) for queue in queues]


async def run_all_async(
    client: PoolClient, requests: Sequence[RequestState]
) -> list[RequestOutput]:
    queues = [asyncio.Queue[Delivery]() for _ in requests]
    with _submitted(client, requests, [_put_from_any_thread(queue) for queue in queues]):
        return [_output_of(await queue.get()) for queue in queues]


def run_lazily(
    client: PoolClient, requests: Iterable[RequestState], window: int, max_values: int
) -> Generator[RequestOutput]:
    """A result for each request, in order, with at most `window` of them under way.

    Unless there is only one, those are expected to hold at most `max_values` together.
    If `requests` raises, the results of the earlier ones still come first.
    """
    started: deque[tuple[RequestState, SimpleQueue[Delivery]]] = deque()
    values = 0
    call = new_call()

    def oldest_is_ready() -> bool:
        return bool(started) and not started[0][1].empty()

    def take_oldest() -> RequestOutput:
        nonlocal values
        request, queue = started[0]
        delivery = queue.get()
        started.popleft()  # Only now, so that an interrupted wait aborts this request too.
        values -= request.expected_memory
        return _output_of(delivery)

    try:
        try:
            for request in requests:
                values += request.expected_memory
                while started and values > max_values:
                    yield take_oldest()
                queue = SimpleQueue[Delivery]()
                request.listener = queue.put
                request.call = call
                client.submit([request])
                started.append((request, queue))
                while len(started) >= window or oldest_is_ready():
                    yield take_oldest()
        except Exception:
            while started:
                yield take_oldest()
            raise
        while started:
            yield take_oldest()
    finally:
        client.abandon(request for request, _ in started)


def stream(client: PoolClient, request: RequestState) -> Generator[RequestOutput]:
    """One request's chunks, as they come."""
    queue = SimpleQueue[Delivery]()
    request.streaming = True
    with _submitted(client, [request], [queue.put]):
        while not (chunk := _output_of(queue.get())).finished:
            yield chunk
    yield chunk


async def stream_async(client: PoolClient, request: RequestState) -> AsyncGenerator[RequestOutput]:
    queue = asyncio.Queue[Delivery]()
    request.streaming = True
    with _submitted(client, [request], [_put_from_any_thread(queue)]):
        while not (chunk := _output_of(await queue.get())).finished:
            yield chunk
    yield chunk


@contextlib.contextmanager
def _submitted(
    client: PoolClient, requests: Sequence[RequestState], listeners: Sequence[Listener]
) -> Generator[None]:
    for request, listener in zip(requests, listeners, strict=True):
        request.listener = listener
    try:
        # Someone is watching a stream, and would rather be refused than kept waiting for room.
        client.submit(requests, wait=not any(request.streaming for request in requests))
        yield
    finally:
        client.abandon(requests)


def _put_from_any_thread(queue: asyncio.Queue[Delivery]) -> Listener:
    loop = asyncio.get_running_loop()

    def put(delivery: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(queue.put_nowait, delivery)

    return put


def _output_of(delivery: Delivery) -> RequestOutput:
    if isinstance(delivery, PoolError):
        raise delivery
    return delivery
