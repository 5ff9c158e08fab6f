"""The devices' copy of the histories, which follows a batch by a token a step."""

import numpy as np
from jax import Array
from numpy.typing import NDArray

from samplepool.sampling.history import History
from samplepool.sampling.settings import PENALTIES
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla.graphs import Graphs, add_entries, take_rows
from samplepool.sampling.xla.padded import row_bucket

_IN_PROMPT = 0.5


class SeenTokens:
    """A [slots, width] table of how often each id was output, plus a half if the prompt has it."""

    def __init__(self, graphs: Graphs, slots: int = 0) -> None:
        self._graphs = graphs
        self._table = graphs.zeros(slots) if slots else None
        self._counted: dict[int, tuple[History, int]] = {}

    def catch_up(self, step: Snapshot) -> None:
        """Bring the slots of penalized rows to the step's positions, drafts aside."""
        rows = [row for row in step.rows_with(PENALTIES).tolist() if row not in step.drafts]
        if not rows:
            return
        # The graphs use the table up, so an interrupted update must leave nothing to trust.
        graphs, table, counted = self._graphs, self._table, self._counted
        self._table, self._counted = None, {}
        if table is None or step.slots[rows].max() >= len(table):
            table, counted = graphs.zeros(max(row_bucket(int(step.slots.max()) + 1), 64)), {}
        slots: list[int] = []
        tokens: list[int] = []
        for row in rows:
            slot, position, history = int(step.slots[row]), step.confirmed(row), step.histories[row]
            known, length = counted.get(slot, (None, 0))
            if known is history and length <= position:
                slots += [slot] * (position - length)
                tokens += step.histories[row].output[length:position]
            else:
                table = graphs.run("put", table, np.int32(slot), self._whole_row(step, row))
            counted[slot] = history, position
        self._table, self._counted = add_entries(graphs, table, slots, tokens, 1), counted

    def tile(self, step: Snapshot, rows: NDArray[np.int64]) -> Array:
        """With drafts. A row without penalties gets any counts, which do nothing to it."""
        graphs = self._graphs
        if self._table is None or not (step.settings["needs"][rows] & PENALTIES).any():
            return graphs.nothing
        seen = take_rows(graphs, self._table, step.slots[rows], graphs.width)
        drafts = [step.drafts.get(row, ()) for row in rows.tolist()]
        places = [place for place, tokens in enumerate(drafts) for _ in tokens]
        return add_entries(graphs, seen, places, [one for some in drafts for one in some], 1)

    def _whole_row(self, step: Snapshot, row: int) -> Array:
        history = step.histories[row]
        output = np.array(history.output[: step.confirmed(row)], np.int64)
        counts = np.bincount(output, minlength=self._graphs.width).astype(np.float32)
        if not step.settings["repetition_last"][row]:
            counts[np.array(history.prompt, np.int64)] += _IN_PROMPT  # Once, however often listed.
        return self._graphs.send(counts[None])
