"""Which keys and values a draft model has.

Its cache has the target's block numbers, so the driver hands out both at once. But it is filled
only when a row is about to get drafts, and so a draft model that is not used costs nothing.
"""

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.messages import ShardInfo, Step


class DraftCache:
    def __init__(self, info: ShardInfo) -> None:
        self._block_size = info.block_size
        # A block stays full while it is in the prefix cache, for the next row that shares it.
        self._is_full = np.zeros(info.num_blocks, np.bool_)
        self._lengths: dict[int, int] = {}  # By row, how much of its history the cache has.

    def apply(self, step: Step) -> None:
        """Call it for every step."""
        for row in step.left:
            self._lengths.pop(row, None)
        shared = {join.row: join.computed // self._block_size for join in step.joined}
        for row, blocks in step.new_blocks.items():
            self._is_full[list(blocks[shared.get(row, 0) :])] = False

    def clear(self) -> None:
        self._is_full[:] = False
        self._lengths.clear()

    def length(self, row: int, blocks: NDArray[np.int32], most: int) -> int:
        """How many of the row's tokens it has, up to `most`. Other rows may have put them there."""
        length = self._lengths.get(row, 0)
        while length < most and self._is_full[blocks[length // self._block_size]]:
            length += self._block_size - length % self._block_size
        return min(length, most)

    def advance(self, row: int, blocks: NDArray[np.int32], length: int) -> None:
        """It now has the first `length` tokens of the row's history, with no refused draft."""
        first = self._lengths.get(row, 0) // self._block_size
        self._is_full[blocks[first : length // self._block_size]] = True
        self._lengths[row] = length
