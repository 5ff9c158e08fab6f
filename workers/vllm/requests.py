"""Describe a flat batch as the requests that vLLM's runner keeps from step to step.

There is one request for each slot. Of its state only the blocks last: its length and its tokens
are given anew every step. The blocks are compared with the slot's table before each use, so
neither a reused slot nor a refused draft can leave anything stale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.workers.backend import FlatBatch


class RequestChunk(NamedTuple):
    """One request's part in a step."""

    name: str
    computed: int
    tokens: int
    is_new: bool  # If so, it replaces any earlier request of this name.
    blocks: list[int]  # Those that vLLM has not been given yet.


class VllmRequests:
    """Remembers which blocks vLLM has been given for each slot, so as to send only the new ones."""

    def __init__(self, slots: int, max_model_len: int, block_size: int) -> None:
        self._block_size = block_size
        # The blocks that vLLM has for each slot, then zeros. No row owns block 0.
        self._given = np.zeros((slots, ceil_div(max_model_len, block_size)), np.int32)

    def chunks(self, batch: FlatBatch) -> list[RequestChunk]:
        """One for each row, in order. Pass them to vLLM, since their blocks count as given."""
        firsts = np.flatnonzero(np.diff(batch.slots, prepend=-1))
        slots = batch.slots[firsts]
        computed = batch.positions[firsts]
        counts = np.diff(firsts, append=len(batch.slots))
        needed = ceil_div(computed + counts, self._block_size)

        width = needed.max()
        given = self._given[slots, :width]
        tables = batch.block_tables[slots, :width]
        in_use = (given != 0) & (np.arange(width) < needed[:, None])
        is_new = ~in_use[:, 0] | (in_use & (given != tables)).any(axis=1)
        kept = np.where(is_new, 0, in_use.sum(axis=1))
        self._given[slots[is_new]] = 0
        blocks: list[list[int]] = [[] for _ in slots]
        for at in np.flatnonzero(kept < needed).tolist():
            added = slice(kept[at], needed[at])
            self._given[slots[at], added] = tables[at, added]
            blocks[at] = tables[at, added].tolist()
        columns = slots.tolist(), computed.tolist(), counts.tolist(), is_new.tolist(), blocks
        return [
            RequestChunk(
                name=str(slot), computed=start, tokens=count, is_new=new, blocks=own_blocks
            )
            for slot, start, count, new, own_blocks in zip(*columns, strict=True)
        ]


def begun_blocks(batch: FlatBatch, block_size: int) -> list[int]:
    """The blocks whose first token is in this batch. Whatever they hold is from an earlier row."""
    first = batch.positions % block_size == 0
    blocks = batch.block_tables[batch.slots[first], batch.positions[first] // block_size]
    return list(map(int, blocks))


def places(
    chunks: Sequence[RequestChunk], lines: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token: its request's line in vLLM's tables, and its index in vLLM's batch.

    `lines` has the line of each chunk. vLLM orders its own flat batch by line.
    """
    counts = np.array([chunk.tokens for chunk in chunks])
    order = np.argsort(lines)
    shifts = np.empty_like(counts)
    shifts[order] = np.cumsum(counts[order])
    shifts -= np.cumsum(counts)
    return np.repeat(lines, counts), np.arange(counts.sum()) + np.repeat(shifts, counts)
