"""Who holds which KV blocks, and which finished ones are worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would change someone's text."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes()).digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1  # Block 0 is kept for padding.
        self._holders: dict[int, int] = {}
        self._blank = list(range(num_blocks - 1, 0, -1))  # A stack, so warm memory goes first.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unheld, oldest first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    def cached(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for digest in hashes:
            if digest not in self._block_of:
                break
            found.append(self._block_of[digest])
        return found

    def take(self, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more, or return None and hold nothing."""
        if fresh + sum(block in self._idle for block in cached) > self.capacity - self.in_use:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._claim() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's end is evicted first, since it is useless without its start.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def remember(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest], self._hash_of[block] = block, digest

    def forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def _claim(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        self.forget(block)
        return block
