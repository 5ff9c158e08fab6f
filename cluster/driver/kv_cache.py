"""Which KV blocks each row holds, and which of them it shares through the prefix cache."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from samplepool._integers import ceil_div
from samplepool.cluster.driver.block_pool import BlockPool
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.rows import Row
from samplepool.cluster.driver.states import RecurrentStates
from samplepool.cluster.driver.window import WindowBlocks
from samplepool.workers.messages import StateMark


class Allocation(NamedTuple):
    """What a row has gained, and the shards have to be told of."""

    blocks: Sequence[int]
    window_blocks: Sequence[int] = ()
    states: Sequence[StateMark] = ()


class KVCacheManager:
    """A full block is cached under a hash of its tokens, all tokens before them, and a salt.

    Every row has a block for each part of its history. A model with a sliding window or with
    recurrent layers has a further pool for those, which the same hashes are the keys of.
    """

    def __init__(self, limits: SchedulerLimits) -> None:
        self.blocks = BlockPool(limits.num_blocks)
        self.window: WindowBlocks | None = None
        self.states: RecurrentStates | None = None
        size = limits.block_size
        if limits.window:
            self.window = WindowBlocks(limits.num_window_blocks, size, limits.window)
        if limits.num_states:
            self.states = RecurrentStates(limits.num_states, size, limits.prefix_caching)
        self.queries = 0  # Tokens that were sought in the prefix cache.
        self.hits = 0  # Tokens that were found there.
        self._further = [part for part in (self.window, self.states) if part]
        self._pools = [self.blocks, *(part.pool for part in self._further)]
        self._block_size = size
        self._prefix_caching = limits.prefix_caching
        self._salt = b""
        # By hash, the blocks that a running row has yet to fill.
        self._pending: dict[bytes, Row] = {}

    @property
    def usage(self) -> float:
        """The share of the fullest pool that rows hold."""
        return max(pool.in_use / pool.capacity for pool in self._pools)

    def set_salt(self, salt: bytes) -> None:
        """A new salt empties the prefix cache. Running rows keep their blocks to themselves."""
        if salt != self._salt:
            self._salt = salt
            self._pending.clear()
            for pool in self._pools:
                pool.uncache_all()

    def is_prefix_pending(self, row: Row) -> bool:
        """Whether a running row is computing a block that this waiting one could then share.

        That is so for a request's later choices, while the first one prefills their prompt.
        """
        if not self._pending:
            return False
        hashes = self._hashes(row, row.skippable)
        found = len(self.blocks.longest_prefix(hashes))
        # A row that has to compute cached blocks again, for their window or state, counts too.
        wanted = hashes[self._resumable(hashes[:found]) : found + 1]
        return not self._pending.keys().isdisjoint(wanted)

    def allocate(self, row: Row) -> Allocation | None:
        """Give a waiting row blocks for its whole history, or return None if there are too few."""
        length = len(row.tokens)
        hashes = self._hashes(row, row.skippable)
        found = self.blocks.longest_prefix(hashes)
        hit = hashes[: self._resumable(hashes[: len(found)])]
        needs = ceil_div(length, self._block_size) - len(hit), found[: len(hit)]
        if not (
            self.blocks.has_room(*needs)
            and (not self.window or self.window.can_start(row, hit))
            and (not self.states or self.states.can_start(row, hit, branch=len(found)))
        ):
            return None
        row.blocks = self.blocks.take(*needs)
        if self.window:
            self.window.start(row, hit)
        if self.states:
            self.states.start(row, hit, branch=len(found))
        row.cached_blocks = len(hit)
        row.scheduled = len(hit) * self._block_size
        for block_hash in self._hashes(row, length)[len(hit) :]:
            self._pending.setdefault(block_hash, row)
        if self._prefix_caching:
            self.queries += length
            self.hits += row.scheduled
        return Allocation(row.blocks, row.window_blocks, row.states)

    def fit_chunk(self, row: Row, count: int) -> int:
        """Shorten a chunk to what the window's pool has blocks for, but not to nothing."""
        if not self.window:
            return count
        return min(count, max(self.window.reach(row) - row.scheduled, 1))

    def extend(self, row: Row, tokens: int) -> Allocation | None:
        """What it gains so as to hold this many tokens, or None if there are too few blocks."""
        gained = self._add_blocks(row, tokens)
        if gained and self.states:
            return gained._replace(states=self.states.extend(row, tokens))
        return gained

    def extend_for_drafts(self, row: Row, drafts: int) -> Allocation | None:
        if self.states and not self.states.pool.available:
            return None
        gained = self._add_blocks(row, row.length + drafts)
        if gained and self.states:
            return gained._replace(states=self.states.extend_for_drafts(row, drafts))
        return gained

    def frees_window_soon(self, row: Row, running: Iterable[Row]) -> bool:
        return bool(self.window and self.window.frees_soon(row, running))

    def advance(self, row: Row, computed: int) -> None:
        """The row will not run its first `computed` tokens again. Cache and release accordingly."""
        may_cache = row.cache_salt == self._salt
        if may_cache and computed // self._block_size > row.cached_blocks:
            for block_hash in self._hashes(row, computed)[row.cached_blocks :]:
                self.blocks.cache(row.blocks[row.cached_blocks], block_hash)
                if self.window:
                    self.window.pool.cache(row.window_blocks[row.cached_blocks], block_hash)
                self._pending.pop(block_hash, None)
                row.cached_blocks += 1
        if self.window:
            self.window.slide(row, computed)
        if self.states:
            self.states.advance(row, computed, row.block_hashes if may_cache else ())

    def uncache(self, row: Row) -> None:
        for block in row.blocks:
            self.blocks.uncache(block)
        for part in self._further:
            for block in part.held(row):
                part.pool.uncache(block)

    def free(self, row: Row) -> None:
        for block_hash in row.block_hashes[row.cached_blocks :]:
            if self._pending.get(block_hash) is row:
                del self._pending[block_hash]
        self.blocks.release(row.blocks)
        row.blocks = []
        for part in self._further:
            part.free(row)

    def _add_blocks(self, row: Row, tokens: int) -> Allocation | None:
        missing = ceil_div(tokens, self._block_size) - len(row.blocks)
        if missing > self.blocks.available or (self.window and tokens > self.window.reach(row)):
            return None
        blocks = self.blocks.take(missing) if missing > 0 else []
        row.blocks += blocks
        return Allocation(blocks, self.window.extend(row, tokens) if self.window else ())

    def _resumable(self, hashes: Sequence[bytes]) -> int:
        """How many of these cached blocks a row can skip. It needs the window and state there."""
        has_window = self.window.resumable(hashes) if self.window else None
        for index in reversed(range(len(hashes))):
            has_state = not self.states or self.states.pool.is_cached(hashes[index])
            if has_state and (has_window is None or has_window[index]):
                return index + 1
        return 0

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
