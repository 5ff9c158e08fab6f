"""Which KV blocks each row holds, and which of them it shares through the prefix cache."""

import hashlib
from array import array

from samplepool._integers import ceil_div
from samplepool.cluster.driver.block_pool import BlockPool
from samplepool.cluster.driver.rows import Row


class KVCacheManager:
    """A full block is cached under a hash of its tokens, all tokens before them, and a salt."""

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.blocks = BlockPool(num_blocks)
        self.queries = 0  # Tokens that were sought in the prefix cache.
        self.hits = 0  # Tokens that were found there.
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._salt = b""
        # By hash, the blocks that a running row has yet to fill.
        self._pending: dict[bytes, Row] = {}

    def set_salt(self, salt: bytes) -> None:
        """A new salt empties the prefix cache. Running rows keep their blocks to themselves."""
        if salt != self._salt:
            self._salt = salt
            self._pending.clear()
            self.blocks.uncache_all()

    def is_prefix_pending(self, row: Row) -> bool:
        """Whether a running row is computing a block that this waiting one could then share.

        That is so for a request's later choices, while the first one prefills their prompt.
        """
        if not self._pending:
            return False
        hashes = self._hashes(row, row.skippable)
        found = len(self.blocks.longest_prefix(hashes))
        return found < len(hashes) and hashes[found] in self._pending

    def allocate(self, row: Row) -> bool:
        """Give a waiting row blocks for its whole history. Returns False if there are too few."""
        length = len(row.tokens)
        shared = self.blocks.longest_prefix(self._hashes(row, row.skippable))
        blocks = self.blocks.take(ceil_div(length, self._block_size) - len(shared), shared)
        if blocks is None:
            return False
        row.blocks = blocks
        row.cached_blocks = len(shared)
        row.scheduled = len(shared) * self._block_size
        for block_hash in self._hashes(row, length)[len(shared) :]:
            self._pending.setdefault(block_hash, row)
        if self._prefix_caching:
            self.queries += length
            self.hits += row.scheduled
        return True

    def extend(self, row: Row, tokens: int) -> list[int] | None:
        """The blocks that it gains so as to hold this many tokens, or None if there are too few."""
        missing = ceil_div(tokens, self._block_size) - len(row.blocks)
        if missing <= 0:
            return []
        blocks = self.blocks.take(missing)
        if blocks is not None:
            row.blocks += blocks
        return blocks

    def cache_full_blocks(self, row: Row, computed: int) -> None:
        """Put the blocks in the prefix cache that the row's first `computed` tokens fill."""
        if computed // self._block_size <= row.cached_blocks or row.cache_salt != self._salt:
            return
        for block_hash in self._hashes(row, computed)[row.cached_blocks :]:
            self.blocks.cache(row.blocks[row.cached_blocks], block_hash)
            self._pending.pop(block_hash, None)
            row.cached_blocks += 1

    def uncache(self, row: Row) -> None:
        for block in row.blocks:
            self.blocks.uncache(block)

    def free(self, row: Row) -> None:
        for block_hash in row.block_hashes[row.cached_blocks :]:
            if self._pending.get(block_hash) is row:
                del self._pending[block_hash]
        self.blocks.release(row.blocks)
        row.blocks = []

    def _hashes(self, row: Row, tokens: int) -> list[bytes]:
        """The hashes of the full blocks among the row's first `tokens`."""
        # A row keeps its salt for as long as it holds blocks that were computed under it.
        if row.cache_salt != self._salt and not row.blocks:
            row.cache_salt = self._salt
            row.block_hashes = []
        size = self._block_size
        full_blocks = tokens // size if self._prefix_caching else 0
        hashes = row.block_hashes
        for index in range(len(hashes), full_blocks):
            parent = hashes[-1] if hashes else row.cache_salt + row.admit.cache_salt
            content = array("i", row.tokens[index * size : (index + 1) * size]).tobytes()
            # A cryptographic hash, since a collision would change someone's text.
            hashes.append(hashlib.sha256(parent + content).digest())
        return hashes[:full_blocks]
