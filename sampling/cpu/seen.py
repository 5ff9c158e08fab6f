"""The CPU's copy of the histories: for each slot, the distinct tokens seen and their counts."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from samplepool.sampling.cpu.kernels.rows import Table
from samplepool.sampling.cpu.kernels.seen import COUNT_WORDS, count_drafts, count_tokens
from samplepool.sampling.cpu.simd import LANES
from samplepool.sampling.history import History
from samplepool.sampling.settings import PENALTIES
from samplepool.sampling.snapshot import Snapshot


class SeenTokens:
    """Follows one batch for the penalties, for the ids in `span`.

    A step adds only the tokens that are new, so its cost does not grow with the output's length.
    """

    def __init__(self, span: range) -> None:
        self._span = span
        # [slot, 0] holds indices into the span, and [slot, 1] how often each one was output.
        self.entries = np.zeros((1, 2, LANES), np.int32)
        self.sizes = np.zeros(1, np.int64)
        # By slot: whose history the slot's list is of, and how many output tokens it has counted.
        self._counted: dict[int, tuple[History, int]] = {}

    def catch_up(self, snapshot: Snapshot) -> None:
        """Bring the slots of penalized rows to the step's positions, drafts aside."""
        rows = [row for row in snapshot.rows_with(PENALTIES).tolist() if row not in snapshot.drafts]
        if not rows:
            return
        _compile_count_drafts()
        slots = snapshot.slots.tolist()
        positions = snapshot.positions.tolist()
        arrivals = []
        most = 0
        for row in rows:
            slot = slots[row]
            position = positions[row]
            history = snapshot.histories[row]
            known, counted = self._counted.get(slot, (None, 0))
            new = history.output[counted:position]
            if known is history and counted <= position:
                arrivals += [(slot, token) for token in new]
                most = max(most, position - counted)
            else:
                prompt = () if snapshot.settings["repetition_last"][row] else history.prompt
                self._rebuild(slot, prompt, history.output[:position])
            self._counted[slot] = history, position
        if arrivals:
            self._reserve(0, int(self.sizes.max()) + most)
            span = self._span
            count_tokens(self.entries, self.sizes, np.array(arrivals), span.start, len(span))

    def count_drafts(self, snapshot: Snapshot, edits: Table) -> Table | None:
        """Point the `edits` of penalized rows after drafts into the array that this returns."""
        if not snapshot.drafts:
            return None
        firsts = [
            row for row in snapshot.rows_with(PENALTIES).tolist() if row in snapshot.draft_lists
        ]
        if not firsts:
            return None
        lists = [snapshot.draft_lists[row] for row in firsts]
        lengths = np.array([len(tokens) for tokens in lists], np.int64)
        drafts = np.fromiter(chain.from_iterable(lists), np.int64)
        slots = snapshot.slots[firsts]
        sizes = self.sizes[slots] + lengths
        counts = np.empty((sizes.sum(), COUNT_WORDS), np.int32)
        first_id = self._span.start
        latest = np.full(len(self._span), -1, np.int32)
        count_drafts(self.entries, self.sizes, slots, drafts, lengths, first_id, latest, counts)

        depths = 1 + np.arange(len(drafts)) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = np.repeat(firsts, lengths) + depths
        addresses = counts.ctypes.data + (sizes.cumsum() - sizes) * counts.strides[0]
        edits["depth"][rows] = depths
        edits["draft_counts"][rows] = np.repeat(addresses, lengths)
        return counts

    def _rebuild(self, slot: int, prompt: Sequence[int], output: list[int]) -> None:
        indices = np.array([*prompt, *output], np.int64) - self._span.start
        is_output = np.arange(len(indices)) >= len(prompt)
        ours = (indices >= 0) & (indices < len(self._span))
        distinct, entry = np.unique(indices[ours], return_inverse=True)
        self._reserve(slot + 1, len(distinct))
        self.entries[slot, :, : len(distinct)] = distinct, np.bincount(entry, is_output[ours])
        self.sizes[slot] = len(distinct)

    def _reserve(self, slots: int, size: int) -> None:
        """Grow to hold `slots` lists of `size` entries. Growing at least doubles, so it is rare."""
        old_slots, _, old_size = self.entries.shape
        size += LANES  # The search reads whole vectors.
        more_slots = slots if slots > old_slots else 0
        more_size = size if size > old_size else 0
        if more_slots or more_size:
            self.entries = np.pad(self.entries, [(0, more_slots), (0, 0), (0, more_size)])
            self.sizes = np.pad(self.sizes, (0, more_slots))


@cache
def _compile_count_drafts() -> None:
    """It compiles with the penalties' other kernels, so that a warm-up needs no drafts."""
    nothing = np.zeros(0, np.int64)
    entries = np.zeros((1, 2, LANES), np.int32)
    counts = np.zeros((1, COUNT_WORDS), np.int32)
    count_drafts(entries, nothing, nothing, nothing, nothing, 0, np.zeros(0, np.int32), counts)
