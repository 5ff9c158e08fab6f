"""Read requests' bodies, under one cap on the memory that they take together."""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.requests import Request

from samplepool.cluster.limits import (
    LARGE_BODY_BYTES,
    MAX_BODY_BYTES,
    MAX_UPLOADED_BYTES,
    SMALL_BODY_BYTES,
    TRANSFER_SECONDS,
)
from samplepool.cluster.server.bodies import too_large
from samplepool.cluster.server.context import RequestContext
from samplepool.cluster.server.errors import ApiError, overloaded

_SLOW_SECONDS = 2
# Finished uploads are never dropped, so huge ones have to leave room for the others.
_CAP_FOR_HUGE_BODIES = MAX_UPLOADED_BYTES * 3 // 4


@dataclass(eq=False)
class _Upload:
    """A body that is still arriving."""

    context: RequestContext
    deadline: asyncio.Timeout
    parts: list[bytes] = field(default_factory=list)
    is_dropped: bool = False


class Uploads:
    """Counts the bytes that have come, not those that were promised. Only the loop may call it.

    Past the cap it drops an unfinished upload, so nobody can hold the room by never finishing.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._bytes_of: dict[RequestContext, int] = {}  # Only of bodies that are not small.
        self._unfinished: set[_Upload] = set()

    async def read(self, request: Request, context: RequestContext) -> bytes:
        """The body, which counts against the cap until `release`. Raises ApiError."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise too_large(MAX_BODY_BYTES)
        upload = _Upload(context, asyncio.timeout(TRANSFER_SECONDS))
        try:
            async with upload.deadline:
                await self._receive(request, upload)
        except TimeoutError:
            if not upload.is_dropped:
                problem = f"body: did not arrive within {TRANSFER_SECONDS} s"
                raise ApiError(
                    408, "timeout", problem, param="body", refusal="invalid_request"
                ) from None
        finally:
            self._unfinished.discard(upload)
        if upload.is_dropped:
            problem = f"the server is busy: large bodies share {MAX_UPLOADED_BYTES} bytes"
            raise overloaded(problem, refusal="queue_full")
        return b"".join(upload.parts)

    def release(self, context: RequestContext) -> None:
        """The request's body is no longer held. A second call does nothing."""
        self.held_bytes -= self._bytes_of.pop(context, 0)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        size = 0
        async for part in request.stream():
            if upload.is_dropped:
                return
            size += len(part)
            if size > MAX_BODY_BYTES:
                raise too_large(MAX_BODY_BYTES)
            upload.parts.append(part)
            if size > SMALL_BODY_BYTES:
                self._count(upload, size)

    def _count(self, upload: _Upload, size: int) -> None:
        self.release(upload.context)
        self._bytes_of[upload.context] = size
        self.held_bytes += size
        self._unfinished.add(upload)
        cap = MAX_UPLOADED_BYTES if size <= LARGE_BODY_BYTES else _CAP_FOR_HUGE_BODIES
        while self.held_bytes > cap and not upload.is_dropped:
            self._drop(max(self._unfinished, key=self._blame))

    def _blame(self, upload: _Upload) -> tuple[bool, int]:
        """Slow uploads are dropped first, and otherwise the largest."""
        is_slow = time.perf_counter() - upload.context.arrived > _SLOW_SECONDS
        return is_slow, self._bytes_of[upload.context]

    def _drop(self, upload: _Upload) -> None:
        self._unfinished.remove(upload)
        self.release(upload.context)
        upload.parts.clear()
        upload.is_dropped = True
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)  # That wakes its reader, which may be waiting for more.
