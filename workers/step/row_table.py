"""The rows that a shard holds, with their block tables. Every stage of a pipeline has one."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from samplepool._integers import ceil_div
from samplepool.workers.backend import FlatBatch
from samplepool.workers.messages import Join, ShardInfo, ShardSpec, Step
from samplepool.workers.step.layout import RowTokens, ShardRow, StepLayout
from samplepool.workers.step.row_states import RowStates


class RowTable:
    def __init__(self, spec: ShardSpec, info: ShardInfo) -> None:
        self.rows: dict[int, ShardRow] = {}  # In the order in which they joined.
        width = ceil_div(spec.max_model_len, info.block_size)
        self.block_tables = np.zeros((spec.max_num_seqs, width), np.int32)
        self._window_tables = np.zeros_like(self.block_tables) if info.window else None
        self._has_states = info.num_states > 0
        self._has_adapters = spec.max_loras > 0
        self._adapters = np.zeros(spec.max_num_seqs, np.int32)  # By slot.
        self._free_slots = list(range(spec.max_num_seqs))  # A heap.

    def apply(self, step: Step, tokens_of: Callable[[Join], RowTokens]) -> None:
        """Make the step's changes. `tokens_of` is called for each join."""
        for row, length in step.rewound.items():
            self.rows[row].rewind(length)
        for row in step.retried:
            self.rows[row].computed -= 1
        for row in step.left:
            slot = self.rows.pop(row).slot
            self.block_tables[slot] = 0
            if self._window_tables is not None:
                self._window_tables[slot] = 0
            self._adapters[slot] = 0
            heapq.heappush(self._free_slots, slot)
        for join in step.joined:
            slot = heapq.heappop(self._free_slots)
            self._adapters[slot] = join.adapter
            self.rows[join.row] = ShardRow(
                slot=slot,
                history=tokens_of(join),
                computed=join.computed,
                score_from=join.score_from,
                samples=join.samples,
                states=RowStates(join.computed) if self._has_states else None,
            )
        self._add_blocks(step)

    def lay_out(
        self, step: Step, drafts: Mapping[int, Sequence[int]]
    ) -> tuple[StepLayout, FlatBatch]:
        """The step's tokens, once its changes have been applied."""
        ordered: Iterable[tuple[int, tuple[int, ShardRow]]] = enumerate(self.rows.items())
        adapters = self._adapters if self._has_adapters and self._adapters.any() else None
        if adapters is not None:  # The kernels then read each adapter once.
            ordered = sorted(ordered, key=lambda entry: int(self._adapters[entry[1][1].slot]))
        layout = StepLayout()
        for index, (row, state) in ordered:
            layout.add(row, index, state, step.chunks.get(row, 1), drafts.get(row, ()))
        return layout, layout.flat(self.block_tables, adapters, self._window_tables)

    def _add_blocks(self, step: Step) -> None:
        """A stage ignores what is meant for a kind of layer that only other stages have."""
        for row, blocks in step.new_blocks.items():
            state = self.rows[row]
            self.block_tables[state.slot, state.blocks : state.blocks + len(blocks)] = blocks
            state.blocks += len(blocks)
        if self._window_tables is not None:
            for row, blocks in step.new_window_blocks.items():
                state = self.rows[row]
                start = state.window_blocks
                self._window_tables[state.slot, start : start + len(blocks)] = blocks
                state.window_blocks += len(blocks)
        for row, marks in step.new_states.items():
            if states := self.rows[row].states:
                states.add(marks)
