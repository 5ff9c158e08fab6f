"""The devices' copy of the histories, which follows a batch by a token a step."""

from collections.abc import Sequence

import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling.history import History
from samplepool.sampling.settings import PENALTIES
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla.graphs import ENTRIES, SamplerGraphs, add_entries, take_rows
from samplepool.sampling.xla.padded import row_bucket

_IN_PROMPT = 0.5


class TokenCountTable:
    """A [slots, width] table of how often each id was output, plus a half if the prompt has it."""

    def __init__(self, graphs: SamplerGraphs, slots: int = 0) -> None:
        self._graphs = graphs
        self._table = graphs.zeros(slots) if slots else None
        # By slot: whose history the slot's row is of, and how many output tokens it has counted.
        self._counted: dict[int, tuple[History, int]] = {}

    def catch_up(self, snapshot: Snapshot) -> None:
        """Bring the slots of penalized rows to the step's positions, drafts aside."""
        rows = [row for row in snapshot.rows_with(PENALTIES).tolist() if row not in snapshot.drafts]
        if not rows:
            return
        # The table is donated to each graph. If this is interrupted, the next step starts afresh.
        graphs = self._graphs
        table = self._table
        counted = self._counted
        self._table = None
        self._counted = {}
        if table is None or snapshot.slots[rows].max() >= len(table):
            table = graphs.zeros(max(row_bucket(int(snapshot.slots.max()) + 1), 64))
            counted = {}
        slots: list[int] = []
        tokens: list[int] = []
        for row in rows:
            slot = int(snapshot.slots[row])
            position = snapshot.confirmed(row)
            history = snapshot.histories[row]
            known, length = counted.get(slot, (None, 0))
            if known is not None and known is history and length <= position:
                slots += [slot] * (position - length)
                tokens += history.output[length:position]
            else:
                table = graphs.run("put", table, np.int32(slot), self._whole_row(snapshot, row))
            counted[slot] = history, position
        self._table = add_entries(graphs, table, slots, tokens, 1)
        self._counted = counted

    def tile(self, snapshot: Snapshot, rows: NDArray[np.int64]) -> Array:
        """The counts for a tile of rows, drafts included.

        A row without penalties may get any counts, since they do nothing to it.
        """
        graphs = self._graphs
        if self._table is None or not (snapshot.settings["needs"][rows] & PENALTIES).any():
            return graphs.zero_tile
        seen = take_rows(graphs, self._table, snapshot.slots[rows], graphs.width)
        if not snapshot.drafts:
            return seen
        drafts = [snapshot.drafts.get(row, ()) for row in rows.tolist()]
        if sum(map(len, drafts)) > ENTRIES:
            seen, drafts = self._add_shared_drafts(seen, snapshot.slots[rows].tolist(), drafts)
        return self._add_drafts(seen, drafts)

    def _add_shared_drafts(
        self, seen: Array, slots: list[int], drafts: list[Sequence[int]]
    ) -> tuple[Array, list[Sequence[int]]]:
        """Count once the drafts that all of a slot's rows have. Also returns each row's others.

        They are added to the slot's shallowest row, which is then copied to its other rows.
        """
        shallowest: dict[int, int] = {}
        for place in sorted(range(len(slots)), key=lambda place: len(drafts[place])):
            shallowest.setdefault(slots[place], place)
        sources = [shallowest[slot] for slot in slots]
        shared = [drafts[place] if place == source else () for place, source in enumerate(sources)]
        seen = self._add_drafts(seen, shared)
        seen = take_rows(self._graphs, seen, np.array(sources), self._graphs.width)
        return seen, [drafts[place][len(drafts[source]) :] for place, source in enumerate(sources)]

    def _add_drafts(self, seen: Array, drafts: list[Sequence[int]]) -> Array:
        """Add each row's `drafts` to a tile of counts, with one entry for each distinct id."""
        width = self._graphs.width
        places = np.repeat(np.arange(len(drafts)), [len(tokens) for tokens in drafts])
        token_ids = np.concatenate([np.asarray(tokens, np.int32) for tokens in drafts])
        cells, counts = np.unique(places * width + token_ids, return_counts=True)
        return add_entries(self._graphs, seen, cells // width, cells % width, counts)

    def _whole_row(self, snapshot: Snapshot, row: int) -> Array:
        history = snapshot.histories[row]
        output = np.array(history.output[: snapshot.confirmed(row)], np.int64)
        counts = np.bincount(output, minlength=self._graphs.width).astype(np.float32)
        if not snapshot.settings["repetition_last"][row]:
            counts[np.array(history.prompt, np.int64)] += _IN_PROMPT  # Once, however often listed.
        return self._graphs.send(counts[None])
