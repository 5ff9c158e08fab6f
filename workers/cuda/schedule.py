"""Cut a step's attention into items of work. The cuts decide its speed, and never its bits."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.workers.backend import FlatBatch
from samplepool.workers.models.ops import AttentionLayer

BLOCK_SIZE = 64  # Tokens in a block of the cache.
QUERY_ROWS = 64  # Pairs of a token and a head in one item. It is the fewest that wgmma takes.
WIDE_HEAD = 256  # The sums of so many rows of a wider head would not fit in the registers.
SPLIT_ROWS = 16  # An item with no more of them may be split by segment of keys.
# A segment spans 4 blocks, or a 16th of those before it, so 131,072 keys make about 80.
SEGMENT_BLOCKS = 4
SEGMENT_GROWTH = 16
_PARTS = 4096  # Split items in a step, over all packs.

Ints = NDArray[np.int32]


class WorkItem(NamedTuple):
    """Some neighbouring tokens of one row, and the range of its blocks that they attend to.

    Each field holds its values for all the items of a step.
    """

    token: Ints  # The first token's index in the batch.
    tokens: Ints  # How many there are.
    position: Ints  # The first token's.
    table: Ints  # Where in the list the row's block table starts, or would if it were whole.
    start: Ints  # The blocks, as indices into that table.
    stop: Ints
    first_part: Ints  # A split item's parts are neighbours in the list.
    parts: Ints


FIELDS = len(WorkItem._fields)


class AttentionSchedule:
    """Makes the list of work that the attention kernel reads in each step.

    One list serves all layers that have the heads and the window of `layer`. If `is_pooled`, they
    take their blocks from the window's pool.
    """

    def __init__(
        self, layer: AttentionLayer, processors: int, max_model_len: int, is_pooled: bool = False
    ) -> None:
        self._is_pooled = is_pooled
        kv_head_of = layer.kv_head_of
        self.rows = rows = QUERY_ROWS if layer.head_dim <= WIDE_HEAD else QUERY_ROWS // 2
        self.window = min(layer.window or max_model_len, max_model_len)
        # A pack is the query heads that share a tile, as (KV head, first query head, how many).
        # Every item is run once for each pack.
        self.packs: list[tuple[int, int, int]] = []
        for kv_head, group in groupby(range(len(kv_head_of)), kv_head_of.__getitem__):
            heads = list(group)
            for at in range(0, len(heads), rows):
                self.packs.append((kv_head, heads[at], len(heads[at : at + rows])))
        self.group = max(heads for _, _, heads in self.packs)
        self.max_parts = _PARTS // len(self.packs)
        self._at_once = max(2 * processors // len(self.packs), 1)
        self._table_width = ceil_div(max_model_len, BLOCK_SIZE)
        bounds = [0]  # The first block of each segment.
        while bounds[-1] < self._table_width:
            bounds.append(bounds[-1] + max(SEGMENT_BLOCKS, bounds[-1] // SEGMENT_GROWTH))
        self._bounds = np.array(bounds)

    def programs(self, tokens: int) -> int:
        """How many to launch for a pack. They take items in turn, so one grid serves any list."""
        return min(tokens + self._at_once, 4 * self._at_once)

    def longest_list(self, tokens: int, rows: int) -> int:
        """The most integers that `work` can return."""
        return (1 + tokens + self.max_parts) * FIELDS + rows * self._table_width

    def destinations(self, batch: FlatBatch) -> Ints:
        """The block that takes each token's keys and values."""
        return self._tables(batch)[batch.slots, batch.positions // BLOCK_SIZE]

    def work(self, batch: FlatBatch) -> Ints:
        """A header with the number of items, FIELDS integers for each, then the block tables."""
        tokens = len(batch.slots)
        if not tokens:
            return np.zeros(FIELDS, np.int32)

        # The blocks that each row sees, one row after another.
        edges = np.flatnonzero(
            np.concatenate([[True], batch.slots[1:] != batch.slots[:-1], [True]])
        )
        firsts = edges[:-1]
        ends = edges[1:]
        passed = self._first_seen(batch.positions[firsts])
        blocks = batch.positions[ends - 1] // BLOCK_SIZE + 1 - passed
        owner, column = _spread(blocks)
        tables = self._tables(batch)[batch.slots[firsts][owner], passed[owner] + column]

        # Cut each row's tokens into runs that fit a tile.
        most = self.rows // self.group
        row, nth = _spread(ceil_div(ends - firsts, most))
        token = firsts[row] + nth * most
        count = np.minimum(ends[row] - token, most)
        position = batch.positions[token]
        start = self._first_seen(position)
        stop = (position + count - 1) // BLOCK_SIZE + 1
        first_segment = self._bounds.searchsorted(start, "right") - 1
        segments = self._bounds.searchsorted(stop) - first_segment
        longest_first, parts = self._parts(count, stop - start, segments)

        # Each part of each run becomes an item.
        item, part = _spread(parts)
        at = longest_first[item]
        parts = parts[item]
        segment = first_segment[at] + part
        items = WorkItem(
            token=token[at],
            tokens=count[at],
            position=position[at],
            table=(blocks.cumsum() - blocks - passed)[row[at]] + (1 + len(at)) * FIELDS,
            start=self._bounds[segment],
            stop=np.where(part == parts - 1, stop[at], self._bounds[segment + 1]),
            first_part=np.arange(len(at), dtype=np.int32) - part,
            parts=parts,
        )
        lines = [np.full(FIELDS, len(at)), np.array(items).T.reshape(-1), tables]
        return np.concatenate(lines, dtype=np.int32)

    def _tables(self, batch: FlatBatch) -> Ints:
        if self._is_pooled and batch.window_tables is not None:
            return batch.window_tables
        return batch.block_tables

    def _first_seen(self, positions: Ints) -> Ints:
        """The first block within each position's window."""
        return np.maximum(positions - (self.window - 1), 0) // BLOCK_SIZE

    def _parts(
        self, count: Ints, blocks: Ints, segments: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], Ints]:
        """An order with the split items first, and the number of parts of each in that order.

        An item is split if it has more blocks than an even share of the step's work, since the
        rest of the GPU would be left waiting for it.
        """
        late = (count * self.group <= SPLIT_ROWS) & (blocks * self._at_once > blocks.sum())
        order = np.lexsort((-blocks, ~late))
        segments = segments[order]
        return order, np.where(late[order] & (segments.cumsum() <= self.max_parts), segments, 1)


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owner = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owner, np.arange(len(owner), dtype=np.int32) - (counts.cumsum() - counts)[owner]
