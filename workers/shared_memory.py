"""How the shards of one host exchange data: through memory that they all map."""

import mmap
import os

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.pipeline import GATHERED_TOP_K
from samplepool.sampling.primitives import Array
from samplepool.workers.cpu.sync import COUNTER_STRIDE, meet


def create_region() -> str:
    """An empty region, and the path by which this user's processes can open it.

    It has no name, so it cannot clash or outlive its users, and no /dev/shm limit applies.
    """
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('samplepool')}"


class SharedMemory:
    """One shard's view of a region. All shards make the same calls in the same order."""

    def __init__(self, path: str, rank: int, shards: int, max_rows: int) -> None:
        self._path = path
        self._rank = rank
        self._size = 0
        self.arrivals = self.allocate(shards * COUNTER_STRIDE * 8).view(np.int64)
        # Two sets take turns, since a fast shard may write while a slow one still reads.
        mailbox = max_rows * GATHERED_TOP_K * 4
        self._mailboxes = self.allocate(2 * shards * mailbox).reshape(2, shards, mailbox)
        self._turn = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Zeroed bytes that are the same memory on every shard."""
        offset, self._size = self._size, self._size + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with open(self._path, "r+b") as file:
            os.posix_fallocate(file.fileno(), offset, size)  # Unlike truncate, it never shrinks.
            return np.frombuffer(mmap.mmap(file.fileno(), size, offset=offset), np.uint8)

    def all_gather(self, array: Array) -> Array:
        self._turn ^= 1
        mailboxes = self._mailboxes[self._turn, :, : array.nbytes].view(array.dtype)
        mailboxes[self._rank] = array.ravel()
        meet(self.arrivals, self._rank)
        return mailboxes.copy().reshape(len(mailboxes), *array.shape)
