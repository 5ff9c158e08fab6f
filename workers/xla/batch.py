"""A step's inputs at fixed shapes. They travel to the devices as one array of integers."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch

_NOWHERE = np.iinfo(np.int32).max  # A write to this place is dropped.


class XlaBatch(NamedTuple):
    """A step's inputs as the graphs see them.

    They are padded with zeros, so a padding token is cached in block 0 and no row attends to it.
    """

    token_ids: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    places: jax.Array  # [tokens] where each is cached, counted in tokens
    sampled: jax.Array  # [logits]
    row_count: jax.Array  # [1]
    row_starts: jax.Array  # [rows + 1] each row's first token, then the count of tokens
    row_lengths: jax.Array  # [rows] the context, this step's tokens included
    block_tables: jax.Array  # [rows, blocks]
    # The same for the window's pool, or empty. Nothing is written to its block 0, which so stays
    # finite and can stand for the blocks behind a window.
    window_places: jax.Array
    window_tables: jax.Array

    def in_window_pool(self) -> "XlaBatch":
        return self._replace(places=self.window_places, block_tables=self.window_tables)


class Bucket(NamedTuple):
    """The sizes that a step is padded to. Each bucket has graphs of its own."""

    tokens: int
    rows: int
    logits: int
    blocks: int
    has_window_pool: bool

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def unpack(self, packed: Any) -> XlaBatch:
        """Cut the one array into its fields. Those of a NumPy array are views of it."""
        parts = []
        start = 0
        for shape in self._shapes():
            parts.append(packed[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return XlaBatch._make(parts)

    def pack(self, flat: FlatBatch, block_size: int, span: int) -> NDArray[np.int32]:
        """A row that crosses a multiple of `span` becomes two. See `pallas.span`."""
        # A new array every time, since the devices may still be reading the last one.
        packed = np.zeros(self.size, np.int32)
        count = len(flat.token_ids)
        starts = np.flatnonzero(np.diff(flat.slots, prepend=-1) | (flat.positions % span == 0))
        stops = np.append(starts[1:], count)
        block, offset = np.divmod(flat.positions, block_size)
        rows = len(starts)
        tables = flat.block_tables[flat.slots[starts]]
        views: Any = self.unpack(packed)
        views.token_ids[:count] = flat.token_ids
        views.positions[:count] = flat.positions
        views.places[:count] = flat.block_tables[flat.slots, block] * block_size + offset
        views.sampled[: len(flat.sampled)] = flat.sampled
        views.row_count[0] = rows
        views.row_starts[: rows + 1] = np.append(starts, count)
        views.row_lengths[:rows] = flat.positions[stops - 1] + 1
        views.block_tables[:rows, : tables.shape[1]] = tables
        if self.has_window_pool:
            by_slot = flat.block_tables if flat.window_tables is None else flat.window_tables
            own = by_slot[flat.slots, block]
            views.window_places[:count] = np.where(own, own * block_size + offset, _NOWHERE)
            views.window_places[count:] = _NOWHERE
            views.window_tables[:rows, : by_slot.shape[1]] = by_slot[flat.slots[starts]]
        return packed

    def caching_only(self, packed: NDArray[np.int32], kept: NDArray[np.bool_]) -> NDArray[np.int32]:
        """A copy in which the other tokens' keys and values go where those of padding do."""
        packed = packed.copy()
        views: Any = self.unpack(packed)
        views.places[~kept] = 0
        if self.has_window_pool:
            views.window_places[~kept] = _NOWHERE
        return packed

    def _shapes(self) -> list[tuple[int, ...]]:
        return [
            (self.tokens,),  # token_ids
            (self.tokens,),  # positions
            (self.tokens,),  # places
            (self.logits,),  # sampled
            (1,),  # row_count
            (self.rows + 1,),  # row_starts
            (self.rows,),  # row_lengths
            (self.rows, self.blocks),  # block_tables
            (self.tokens * self.has_window_pool,),  # window_places
            (self.rows * self.has_window_pool, self.blocks),  # window_tables
        ]
