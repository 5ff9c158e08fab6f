"""Describe a flat batch as the requests that vLLM's runner keeps from step to step.

There is one request for each slot. Of its state only the blocks last: its length and its tokens
are given anew every step. The blocks are compared with the slot's table before each use, so
neither a reused slot nor a refused draft can leave anything stale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch


class Run(NamedTuple):
    """One request's part in a step."""

    name: str
    computed: int
    tokens: int
    is_new: bool  # If so, it replaces any earlier request of this name.
    blocks: list[int]  # Those that vLLM has not been given yet.


class Requests:
    def __init__(self, slots: int, max_model_len: int, block_size: int) -> None:
        self._block_size = block_size
        # The blocks that vLLM has for each slot, then zeros. No row owns block 0.
        self._given = np.zeros((slots, -(-max_model_len // block_size)), np.int32)

    def runs(self, batch: FlatBatch) -> list[Run]:
        """In the batch's order. They have to reach vLLM, since this counts them as told."""
        firsts = np.flatnonzero(np.diff(batch.slots, prepend=-1))
        slots, computed = batch.slots[firsts], batch.positions[firsts]
        counts = np.diff(firsts, append=len(batch.slots))
        needed = -(-(computed + counts) // self._block_size)

        width = needed.max()
        given, tables = self._given[slots, :width], batch.block_tables[slots, :width]
        in_use = (given != 0) & (np.arange(width) < needed[:, None])
        is_new = ~in_use[:, 0] | (in_use & (given != tables)).any(axis=1)
        kept = np.where(is_new, 0, in_use.sum(axis=1))
        self._given[slots[is_new]] = 0
        blocks: list[list[int]] = [[] for _ in slots]
        for at in np.flatnonzero(kept < needed).tolist():
            added = slice(kept[at], needed[at])
            self._given[slots[at], added] = tables[at, added]
            blocks[at] = tables[at, added].tolist()
        names = map(str, slots.tolist())
        return list(map(Run, names, computed.tolist(), counts.tolist(), is_new.tolist(), blocks))


def begun_blocks(batch: FlatBatch, block_size: int) -> list[int]:
    """Those whose first token is in this batch. All that they hold is an earlier owner's."""
    first = batch.positions % block_size == 0
    blocks = batch.block_tables[batch.slots[first], batch.positions[first] // block_size]
    return list(map(int, blocks))


def places(
    runs: Sequence[Run], lines: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token of the batch: its request's line in vLLM's tables, and its index in vLLM's
    own flat batch, which goes line by line. `lines` has one for each run."""
    counts, order = np.array([run.tokens for run in runs]), np.argsort(lines)
    shifts = np.empty_like(counts)
    shifts[order] = np.cumsum(counts[order])
    shifts -= np.cumsum(counts)
    return np.repeat(lines, counts), np.arange(counts.sum()) + np.repeat(shifts, counts)
