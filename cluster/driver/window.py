"""The blocks of the layers that have a sliding window. A row holds only its last few."""

from collections.abc import Iterable, Sequence

from samplepool._integers import ceil_div
from samplepool.cluster.driver.block_pool import BlockPool
from samplepool.cluster.driver.rows import Row
from samplepool.workers.capacity import window_blocks


class WindowBlocks:
    """Keeps `Row.window_blocks`. `KVCacheManager` asks whether there is room before it takes."""

    def __init__(self, num_blocks: int, block_size: int, window: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._span = window_blocks(window, block_size)

    def resumable(self, hashes: Sequence[bytes]) -> list[bool]:
        """For each of a prefix's blocks: whether the window that follows it is cached."""
        found = []
        run = 0
        for count, block_hash in enumerate(hashes, 1):
            run = run + 1 if self.pool.is_cached(block_hash) else 0
            found.append(run >= min(self._span - 1, count))
        return found

    def can_start(self, row: Row, hit: Sequence[bytes]) -> bool:
        return self.pool.has_room(*self._first_needs(row, hit))

    def start(self, row: Row, hit: Sequence[bytes]) -> None:
        """Give it blocks for a window, or for its history. `hit` has the skipped ones' hashes."""
        row.window_start = self._first_block(len(hit))
        row.window_blocks = [0] * row.window_start + self.pool.take(*self._first_needs(row, hit))

    def reach(self, row: Row) -> int:
        """How many of its tokens would have blocks, if it took all that are left."""
        return (len(row.window_blocks) + self.pool.available) * self._block_size

    def extend(self, row: Row, tokens: int) -> list[int]:
        blocks = self.pool.take(ceil_div(tokens, self._block_size) - len(row.window_blocks))
        row.window_blocks += blocks
        return blocks

    def slide(self, row: Row, computed: int) -> None:
        """Release the blocks that no token reads but the row's first `computed`."""
        for index in range(row.window_start, self._first_block(computed // self._block_size)):
            block = row.window_blocks[index]
            # Few rows share only a part of an output, so its blocks would evict better ones.
            if index * self._block_size >= row.prompt_length:
                self.pool.uncache(block)
            self.pool.release([block])
            row.window_start = index + 1

    def frees_soon(self, row: Row, running: Iterable[Row]) -> bool:
        """Whether `row`, which finds no block, can expect one once the planned steps return."""
        if self.pool.available:
            return False
        if row.steps_in_flight and len(self.held(row)) >= self._span:
            return True
        return any(len(other.window_blocks) - other.window_start > self._span for other in running)

    def held(self, row: Row) -> list[int]:
        return row.window_blocks[row.window_start :]

    def free(self, row: Row) -> None:
        self.pool.release(self.held(row))
        row.window_blocks = []
        row.window_start = 0

    def _first_block(self, block: int) -> int:
        """The first of a row's blocks that a token in this one may read."""
        return max(block + 1 - self._span, 0)

    def _first_needs(self, row: Row, hit: Sequence[bytes]) -> tuple[int, list[int]]:
        """How many new blocks it starts with, and which cached ones."""
        first = self._first_block(len(hit))
        stop = min(first + self._span, ceil_div(len(row.tokens), self._block_size))
        return stop - len(hit), self.pool.longest_prefix(hit[first:])
