"""Cut a step's attention into items of work. The cuts decide its speed, and never its bits."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch

BLOCK_SIZE = 64  # Tokens in a block of the cache, which is also one tile of keys.
QUERY_ROWS = 64  # Pairs of a token and a head in one item. It is the fewest that wgmma takes.
SPLIT_ROWS = 16  # An item with no more of them may be split by segment of keys.
# A segment spans 4 blocks, or a 16th of those before it, so 131,072 keys make about 80.
SEGMENT_BLOCKS, SEGMENT_GROWTH = 4, 16
_PARTS = 4096  # Split items in a step, over all packs.

Ints = NDArray[np.int32]


class Item(NamedTuple):
    """Neighbouring tokens of one row, and a range of its blocks. Each field is a column."""

    token: Ints
    tokens: Ints
    position: Ints
    table: Ints  # Where in the list the row's block table starts.
    start: Ints
    stop: Ints
    first_part: Ints  # A split item's parts are neighbours in the list.
    parts: Ints


FIELDS = len(Item._fields)


class Schedule:
    def __init__(self, kv_head_of: Sequence[int], processors: int, max_model_len: int) -> None:
        # A pack is (KV head, first query head, query heads). Each runs every item.
        self.packs: list[tuple[int, int, int]] = []
        for kv_head, group in groupby(range(len(kv_head_of)), kv_head_of.__getitem__):
            heads = list(group)
            for at in range(0, len(heads), QUERY_ROWS):
                self.packs.append((kv_head, heads[at], len(heads[at : at + QUERY_ROWS])))
        self.group = max(heads for _, _, heads in self.packs)
        self.max_parts = _PARTS // len(self.packs)
        self._at_once = max(2 * processors // len(self.packs), 1)
        self._table_width = -(-max_model_len // BLOCK_SIZE)
        bounds = [0]
        while bounds[-1] < self._table_width:
            bounds.append(bounds[-1] + max(SEGMENT_BLOCKS, bounds[-1] // SEGMENT_GROWTH))
        self._bounds = np.array(bounds)

    def programs(self, tokens: int) -> int:
        """For each pack. They take the items in turn, so a graph's one grid serves any list."""
        return min(tokens + self._at_once, 4 * self._at_once)

    def longest_list(self, tokens: int, rows: int) -> int:
        return (1 + tokens + self.max_parts) * FIELDS + rows * self._table_width

    def work(self, batch: FlatBatch) -> Ints:
        """One line with the number of items, a line for each, and then the block tables."""
        tokens = len(batch.slots)
        if not tokens:
            return np.zeros(FIELDS, np.int32)
        edges = np.flatnonzero(
            np.concatenate([[True], batch.slots[1:] != batch.slots[:-1], [True]])
        )
        firsts, ends = edges[:-1], edges[1:]
        blocks = batch.positions[ends - 1] // BLOCK_SIZE + 1
        owner, column = _spread(blocks)
        tables = batch.block_tables[batch.slots[firsts][owner], column]

        most = QUERY_ROWS // self.group
        row, nth = _spread(-(-(ends - firsts) // most))
        token = firsts[row] + nth * most
        count = np.minimum(ends[row] - token, most)
        stop = (batch.positions[token] + count - 1) // BLOCK_SIZE + 1
        longest_first, parts = self._parts(count, stop)

        item, part = _spread(parts)
        at, parts = longest_first[item], parts[item]
        items = Item(
            token=token[at],
            tokens=count[at],
            position=batch.positions[token[at]],
            table=(blocks.cumsum() - blocks)[row[at]] + (1 + len(at)) * FIELDS,
            start=self._bounds[part],
            stop=np.where(part == parts - 1, stop[at], self._bounds[part + 1]),
            first_part=np.arange(len(at), dtype=np.int32) - part,
            parts=parts,
        )
        lines = [np.full(FIELDS, len(at)), np.array(items).T.reshape(-1), tables]
        return np.concatenate(lines, dtype=np.int32)

    def _parts(self, count: Ints, stop: Ints) -> tuple[NDArray[np.intp], Ints]:
        """An order with the split items first, and the number of parts of each in that order.

        An item is split if the GPU would be left waiting for it.
        """
        late = (count * self.group <= SPLIT_ROWS) & (stop * self._at_once > stop.sum())
        order = np.lexsort((-stop, ~late))
        segments = self._bounds.searchsorted(stop[order])
        return order, np.where(late[order] & (segments.cumsum() <= self.max_parts), segments, 1)


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owner = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owner, np.arange(len(owner), dtype=np.int32) - (counts.cumsum() - counts)[owner]
