"""A pool's blocks or states by number: which are in use, which are cached, and which are free."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A cached block that no row uses stays cached until its space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1  # Block 0 is kept for padding.
        self._references: dict[int, int] = {}  # How many rows use each block, if any do.
        self._free = list(range(num_blocks - 1, 0, -1))  # A stack, so warm memory goes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached and unused, oldest first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.capacity - len(self._references)

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks that have these hashes, up to the first that is missing."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            found.append(self._block_of[block_hash])
        return found

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._evictable for block in shared) <= self.available

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Use the `shared` blocks and `count` new ones, for which there has to be room."""
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *(self._new_block() for _ in range(count))]
        for block in blocks:
            self._references[block] = self._references.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's end is evicted first, since it is useless without its start.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def uncache(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def evict(self, block_hash: bytes) -> None:
        """Free the block that has this hash, if there is one and no row uses it."""
        block = self._block_of.get(block_hash, 0)
        if block in self._evictable:
            del self._evictable[block]
            self.uncache(block)
            self._free.append(block)

    def uncache_all(self) -> None:
        self._free.extend(self._evictable)
        self._evictable.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def _new_block(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._evictable.popitem(last=False)
        self.uncache(block)
        return block
