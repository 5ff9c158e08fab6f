"""Keeps the device's lists of seen and biased tokens up to date. kernels/edits.py reads them."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling.cuda.layout import ENTRY_WORDS, HEADER_BYTES
from samplepool.sampling.cuda.transfers import upload
from samplepool.sampling.history import History
from samplepool.sampling.settings import BIAS, PENALTIES
from samplepool.sampling.snapshot import Snapshot

# Arrivals are output tokens that a slot's list has yet to count. With more, the list is rebuilt.
# The same limit holds for drafts, since the device adds tokens to a list one after another.
MOST_ARRIVALS = 16
_DRAFT_WORDS = 3
_OUTPUT = attrgetter("output")


class DeviceHistories:
    """A list on the device for each slot, and the host's record of what each list has counted."""

    def __init__(self, span: range, slots: int, device: torch.device) -> None:
        self._span = span
        shape = slots, len(span) + 1, ENTRY_WORDS
        self.lists = torch.empty(shape, dtype=torch.int32, device=device)
        self._owners = np.full(slots, None, object)
        self._counted = np.zeros(slots, np.int64)  # How much of the owner's output a list holds.
        self._uncounted = False  # Whether the device has yet to count the last arrivals.

    def catch_up(self, snapshot: Snapshot, records: NDArray[Any]) -> NDArray[np.int32]:
        """Rebuild the lists that are stale, and note in `records` what the others have to count.

        Returns the new tokens, which go after the records in the draw's table.
        """
        if self._uncounted:  # The last step was never launched, so no list can be trusted.
            self._owners[:] = None
        self._uncounted = True
        records["patched"] = snapshot.settings["needs"] & (PENALTIES | BIAS)
        records["slot"] = snapshot.slots
        # Rows after drafts share their slot with the row before them, which keeps it up to date.
        leading = records["patched"].copy()
        leading[list(snapshot.drafts)] = False
        rows = np.flatnonzero(leading)
        slots = snapshot.slots[rows]
        histories = np.fromiter(snapshot.histories, object, len(snapshot))[rows]
        penalized = (snapshot.settings["needs"][rows] & PENALTIES) != 0
        ends = np.where(penalized, snapshot.positions[rows], 0)

        behind = ends - self._counted[slots]
        stale = (self._owners[slots] != histories) | (behind < 0) | (behind > MOST_ARRIVALS)
        if lists := snapshot.draft_lists:
            records["proposed"][list(lists)] = list(map(len, lists.values()))
            stale |= records["proposed"][rows] > MOST_ARRIVALS
            records["proposed"][rows[stale]] = 0
            records["proposed"][~leading] = 0
        for at in np.flatnonzero(stale).tolist():
            with_prompt = penalized[at] and not snapshot.settings["repetition_last"][rows[at]]
            drafts = lists.get(rows[at], ())
            self._rebuild(slots[at], histories[at], with_prompt, ends[at], drafts)
        behind[stale] = 0
        self._owners[slots] = histories
        self._counted[slots] = ends
        records["arrivals"][rows] = behind

        # This is output[end - behind : end] of each history, with no Python loop over the rows.
        spans = map(slice, (ends - behind).tolist(), ends.tolist())
        arrivals = chain.from_iterable(map(getitem, map(_OUTPUT, histories), spans))
        return _new_tokens(snapshot, records, np.fromiter(arrivals, np.int32))

    def counted(self) -> None:
        """Note that the kernels which count the last arrivals have been launched."""
        self._uncounted = False

    def _rebuild(
        self, slot: int, history: History, with_prompt: bool, length: int, drafts: Sequence[int]
    ) -> None:
        """Upload a slot's whole list. layout.ENTRY_WORDS describes an entry.

        A draft token gets an entry with no count, so that the kernels visit it.
        """
        prompt = history.prompt if with_prompt else ()
        controls = history.controls
        prompted = np.array(prompt, np.int64) - self._span.start
        output = np.array(history.output[:length], np.int64) - self._span.start
        biased = np.array(controls.bias_ids, np.int64) - self._span.start
        drafted = np.array(drafts, np.int64) - self._span.start
        indices = np.unique(np.concatenate([prompted, output, biased, drafted]))
        entries = np.zeros((len(indices), ENTRY_WORDS), np.int32)
        entries[:, 0] = indices
        entries[:, 1] = 2 * np.bincount(indices.searchsorted(output), minlength=len(indices))
        entries[indices.searchsorted(prompted), 1] |= 1
        entries[indices.searchsorted(biased), 2] = controls.bias_values.view(np.int32)
        ours = entries[(indices >= 0) & (indices < len(self._span))]
        upload(np.vstack([[len(ours), 0, 0], ours]), self.lists[slot, : len(ours) + 1])


def _new_tokens(
    snapshot: Snapshot, records: NDArray[Any], arrivals: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Each slot's arrivals followed by its drafts. It also points each record at its own."""
    first = (HEADER_BYTES + records.nbytes) // 4
    if not snapshot.drafts:
        records["new_tokens"] = first + np.cumsum(records["arrivals"]) - records["arrivals"]
        return arrivals
    rows = np.fromiter(snapshot.drafts, np.int64)
    depths = np.fromiter(map(len, snapshot.drafts.values()), np.int64)
    token_ids = np.array([tokens[-1] for tokens in snapshot.drafts.values()])
    leaders = rows - depths  # For each draft, its slot's first row.
    lengths = np.bincount(leaders, minlength=len(records))
    sizes = records["arrivals"] + _DRAFT_WORDS * lengths
    ends = np.cumsum(sizes)
    draft_starts = (ends - _DRAFT_WORDS * lengths)[leaders]
    records["new_tokens"] = first + ends - sizes
    records["new_tokens"][rows] = first + draft_starts
    records["depth"][rows] = depths
    records["drafts"][rows] = lengths[leaders]

    words = np.full(ends[-1], -1, np.int32)
    for number, column in enumerate(_sorted_drafts(leaders, token_ids, depths)):
        words[draft_starts + number * lengths[leaders] + depths - 1] = column
    words[words < 0] = arrivals
    return words


def _sorted_drafts(
    leaders: NDArray[np.int64], token_ids: NDArray[np.int64], depths: NDArray[np.int64]
) -> tuple[NDArray[np.int64], ...]:
    """The three columns in which a slot's drafts are sent, sorted by id and then by depth.

    They are the id, the depth, and how often the id has been drafted up to there. So the drafts
    7, 4, 7 are sent as 4, 7, 7, then 2, 1, 3, and then 1, 1, 2.
    """
    keys = leaders << 32 | token_ids
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    times = 1 + np.arange(len(keys)) - keys.searchsorted(keys)
    return token_ids[order], depths[order], times
