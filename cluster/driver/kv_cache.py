"""Which KV blocks each row holds, and which of them it shares through the prefix cache."""

from samplepool.cluster.driver.block_pool import BlockPool, chain_hash
from samplepool.cluster.driver.rows import Row


class Holdings:
    def __init__(self, num_blocks: int, block_size: int, caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.queries = self.hits = 0  # Tokens sought in the prefix cache, and found.
        self._size, self._caching = block_size, caching
        # Blocks that a running row has yet to fill. Another that needs them waits for it.
        self._promised: dict[bytes, Row] = {}

    def awaits_another(self, row: Row) -> bool:
        """Whether more of its history is about to be cached, as for a request's later choices."""
        if not self._promised:
            return False
        hashes = self._hashes(row, row.skippable)
        found = len(self.pool.cached(hashes))
        return found < len(hashes) and hashes[found] in self._promised

    def seat(self, row: Row) -> bool:
        """Give it blocks for its whole history, if there are enough."""
        cached = self.pool.cached(self._hashes(row, row.skippable))
        blocks = self.pool.take(self._blocks_for(len(row.tokens)) - len(cached), cached)
        if blocks is None:
            return False
        row.blocks, row.remembered, row.scheduled = blocks, len(cached), len(cached) * self._size
        for digest in self._hashes(row, len(row.tokens))[len(cached) :]:
            self._promised.setdefault(digest, row)
        if self._caching:
            self.queries, self.hits = self.queries + len(row.tokens), self.hits + row.scheduled
        return True

    def extend(self, row: Row, tokens: int) -> list[int] | None:
        """The blocks that it gains so as to hold this many tokens, or None if there are too few."""
        missing = self._blocks_for(tokens) - len(row.blocks)
        blocks = self.pool.take(missing) if missing > 0 else []
        row.blocks += blocks or ()
        return blocks

    def remember(self, row: Row, computed: int) -> None:
        """Offer the prefix cache the blocks that a returned step has filled."""
        if computed // self._size > row.remembered:
            for digest in self._hashes(row, computed)[row.remembered :]:
                self.pool.remember(row.blocks[row.remembered], digest)
                self._promised.pop(digest, None)
                row.remembered += 1

    def forget(self, row: Row) -> None:
        for block in row.blocks:
            self.pool.forget(block)

    def release(self, row: Row) -> None:
        for digest in row.hashes[row.remembered :]:
            if self._promised.get(digest) is row:
                del self._promised[digest]
        self.pool.release(row.blocks)
        row.blocks = []

    def _hashes(self, row: Row, tokens: int) -> list[bytes]:
        size = self._size
        full = tokens // size if self._caching else 0
        for index in range(len(row.hashes), full):
            parent = row.hashes[-1] if row.hashes else b""
            row.hashes.append(chain_hash(parent, row.tokens[index * size : (index + 1) * size]))
        return row.hashes[:full]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)
