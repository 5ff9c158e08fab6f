"""How the shards of one host exchange data: through memory that they all map."""

import mmap
import os

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.workers.cpu.kernels.sync import COUNTER_STRIDE, WAITED, barrier
from samplepool.workers.transport.collective import ByteCollective

_BUFFER_BYTES = 1 << 19


class SharedMemory(ByteCollective):
    """One shard's view of the region at `path`: a collective, and an allocator of shared arrays.

    All shards must make the same calls in the same order, `allocate` included.
    """

    def __init__(self, path: str, rank: int, shards: int) -> None:
        self.rank = rank
        self.size = shards
        self._path = path
        self._end = 0
        self.arrivals = self.allocate(shards * COUNTER_STRIDE * 8).view(np.int64)
        # Each shard writes what it sends into a buffer of its own. Two sets of buffers take turns,
        # since a fast shard may write the next message while a slow one still reads the last.
        self._buffers = self.allocate(2 * shards * _BUFFER_BYTES).reshape(2, shards, -1)
        self._turn = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Zeroed bytes that are the same memory on every shard."""
        offset = self._end
        self._end = self._end + round_up(size, mmap.PAGESIZE)
        with open(self._path, "r+b") as file:
            os.posix_fallocate(file.fileno(), offset, size)  # Unlike truncate, it never shrinks.
            return np.frombuffer(mmap.mmap(file.fileno(), size, offset=offset), np.uint8)

    def waited(self) -> float:
        return int(self.arrivals[self.rank * COUNTER_STRIDE + WAITED]) / 1e9

    def _exchange(self, own: NDArray[np.uint8], collected: NDArray[np.uint8]) -> None:
        """A large array takes several turns."""
        senders = len(collected)
        for start in range(0, len(own), _BUFFER_BYTES):
            part = own[start : start + _BUFFER_BYTES]
            self._turn = 1 - self._turn
            buffers = self._buffers[self._turn, :senders, : len(part)]
            if self.rank < senders:
                buffers[self.rank] = part
            barrier(self.arrivals, self.rank)
            collected[:, start : start + len(part)] = buffers
