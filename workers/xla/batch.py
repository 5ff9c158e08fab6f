"""A step's inputs at fixed shapes. They travel to the devices as one array of integers."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch


class Batch(NamedTuple):
    """Padding is zero, so a padding token is cached in block 0 and no row attends to it."""

    token_ids: jax.Array  # [tokens]
    positions: jax.Array  # [tokens]
    places: jax.Array  # [tokens] where each is cached, counted in tokens
    sampled: jax.Array  # [logits]
    row_count: jax.Array  # [1]
    row_starts: jax.Array  # [rows + 1] each row's first token, then the count of tokens
    row_lengths: jax.Array  # [rows] the context, this step's tokens included
    block_tables: jax.Array  # [rows, blocks]


class Bucket(NamedTuple):
    tokens: int
    rows: int
    logits: int
    blocks: int

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def unpack(self, packed: Any) -> Batch:
        """The parts of a NumPy array are views of it."""
        parts, start = [], 0
        for shape in self._shapes():
            parts.append(packed[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return Batch._make(parts)

    def pack(self, flat: FlatBatch, block_size: int, span: int) -> NDArray[np.int32]:
        """A row that crosses a multiple of `span` becomes two. See `pallas.span`."""
        # A new array every time, since the devices may still be reading the last one.
        packed, count = np.zeros(self.size, np.int32), len(flat.token_ids)
        starts = np.flatnonzero(np.diff(flat.slots, prepend=-1) | (flat.positions % span == 0))
        stops = np.append(starts[1:], count)
        block, offset = np.divmod(flat.positions, block_size)
        values = (
            flat.token_ids,
            flat.positions,
            flat.block_tables[flat.slots, block] * block_size + offset,
            flat.sampled,
            np.array([len(starts)]),
            np.append(starts, count),
            flat.positions[stops - 1] + 1,
            flat.block_tables[flat.slots[starts]],
        )
        for part, value in zip(self.unpack(packed), values, strict=True):
            part[tuple(map(slice, value.shape))] = value
        return packed

    def _shapes(self) -> list[tuple[int, ...]]:
        vectors = *[self.tokens] * 3, self.logits, 1, self.rows + 1, self.rows
        return [*((length,) for length in vectors), (self.rows, self.blocks)]
