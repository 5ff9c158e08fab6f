"""The devices' copy of the histories, which follows a batch by a token a step."""

import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling.history import History
from samplepool.sampling.settings import PENALTIES
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla.graphs import SamplerGraphs, add_entries, take_rows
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
        drafts = [snapshot.drafts.get(row, ()) for row in rows.tolist()]
        places = [place for place, tokens in enumerate(drafts) for _ in tokens]
        token_ids = [token for tokens in drafts for token in tokens]
        return add_entries(graphs, seen, places, token_ids, 1)

    def _whole_row(self, snapshot: Snapshot, row: int) -> Array:
        history = snapshot.histories[row]
        output = np.array(history.output[: snapshot.confirmed(row)], np.int64)
        counts = np.bincount(output, minlength=self._graphs.width).astype(np.float32)
        if not snapshot.settings["repetition_last"][row]:
            counts[np.array(history.prompt, np.int64)] += _IN_PROMPT  # Once, however often listed.
        return self._graphs.send(counts[None])
