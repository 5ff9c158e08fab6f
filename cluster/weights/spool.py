"""The pool's own copy of the tensors that it was given, since a trainer changes its own.

They are kept in one nameless temporary file, so they take no memory that the system cannot
reclaim, and nothing is left behind however the process ends. Shards read them over TCP, as
workers/weights/spooled.py describes.
"""

import hashlib
import mmap
import os
import secrets
import socket
import tempfile
import threading
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.cluster.errors import PoolError
from samplepool.cluster.weights.tensors import header_of
from samplepool.workers.transport.rpc import knows_secret
from samplepool.workers.transport.sockets import listen_on
from samplepool.workers.weights.spooled import READ_REQUEST, SpoolAddress, SpooledTensor


@dataclass(frozen=True, eq=False)
class Extent:
    """Where a tensor's bytes are in the file. They stay for as long as this object lives."""

    start: int
    size: int


@dataclass(frozen=True)
class KeptTensor:
    tensor: SpooledTensor
    extent: Extent


class Spool:
    """It listens on `host` until `close`. Any thread may add tensors."""

    def __init__(self, host: str) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  Closed by _reclaim.
        self._lock = threading.Lock()
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # Starts, by size.
        self._extents = weakref.WeakValueDictionary[bytes, Extent]()  # By digest.
        # The garbage collector adds to it, on any thread and perhaps with a lock held.
        self._dropped = SimpleQueue[tuple[int, int] | None]()
        self._hasher = ThreadPoolExecutor(1, "samplepool-hash")
        self._listener = listen_on(host)
        self.address = SpoolAddress(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        for work in (self._accept, self._reclaim):
            threading.Thread(target=work, name="samplepool-spool", daemon=True).start()

    def add(self, values: NDArray[Any]) -> KeptTensor:
        """Copy a contiguous array, unless it has those bytes already. Raises PoolError."""
        content = values.reshape(-1).view(np.uint8).data
        try:
            hashing = self._hasher.submit(hashlib.sha256, content)
        except RuntimeError:
            raise PoolError("the pool is closed") from None
        try:
            extent = self._write(content)
        except (OSError, ValueError) as error:
            problem = f"cannot keep a copy of the weights in {tempfile.gettempdir()}: {error}"
            raise PoolError(f"{problem}; make room there, or set TMPDIR") from None
        finally:
            wait([hashing])  # The caller may reuse the array's memory for its next tensor.
        digest = hashing.result().digest()
        with self._lock:
            extent = self._extents.setdefault(digest, extent)
        return KeptTensor(SpooledTensor(digest, header_of(values)), extent)

    def close(self) -> None:
        self._hasher.shutdown()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # It ends the wait in `accept`.
        self._dropped.put(None)

    def _write(self, content: memoryview) -> Extent:
        size = round_up(len(content), mmap.ALLOCATIONGRANULARITY)
        with self._lock:
            start = self._free[size].pop() if self._free[size] else self._end
            self._end = max(self._end, start + size)
        extent = Extent(start, len(content))
        if size:  # To mmap, a size of 0 is the rest of the file.
            weakref.finalize(extent, self._dropped.put, (start, extent.size)).atexit = False
        written = 0
        while written < len(content):
            written += os.pwrite(self._file.fileno(), content[written:], start + written)
        return extent

    def _reclaim(self) -> None:
        """Give the space of dropped tensors to the system, and their places to later ones."""
        with self._file:
            while dropped := self._dropped.get():
                start, size = dropped
                # Where the file system cannot punch holes, the place is still reused.
                with (
                    suppress(OSError, ValueError),
                    mmap.mmap(self._file.fileno(), size, offset=start) as pages,
                ):
                    pages.madvise(mmap.MADV_REMOVE)
                with self._lock:
                    self._free[round_up(size, mmap.ALLOCATIONGRANULARITY)].append(start)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                name = "samplepool-spool"
                threading.Thread(target=self._serve, args=[peer], name=name, daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        """It hangs up on a request that it cannot answer."""
        with peer, suppress(OSError, ValueError):
            if not knows_secret(peer, self.address.secret):
                return
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._answer(peer, peer.recv(READ_REQUEST.size, socket.MSG_WAITALL)):
                pass

    def _answer(self, peer: socket.socket, request: bytes) -> bool:
        if len(request) < READ_REQUEST.size:
            return False
        digest, first, count = READ_REQUEST.unpack(request)
        extent = self._extents.get(digest)
        if extent is None or first + count > extent.size:
            return False
        sent = 0
        while sent < count:
            offset = extent.start + first + sent
            sent += os.sendfile(peer.fileno(), self._file.fileno(), offset, count - sent)
        return True
