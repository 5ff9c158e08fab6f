"""Keeps the device's lists of seen and biased tokens up to date. kernels/edits.py reads them."""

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
MOST_ARRIVALS = 16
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
        for at in np.flatnonzero(stale).tolist():
            with_prompt = penalized[at] and not snapshot.settings["repetition_last"][rows[at]]
            self._rebuild(slots[at], histories[at], with_prompt, ends[at])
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

    def _rebuild(self, slot: int, history: History, with_prompt: bool, length: int) -> None:
        """Upload a slot's whole list. layout.ENTRY_WORDS describes an entry."""
        prompt = history.prompt if with_prompt else ()
        controls = history.controls
        prompted = np.array(prompt, np.int64) - self._span.start
        output = np.array(history.output[:length], np.int64) - self._span.start
        biased = np.array(controls.bias_ids, np.int64) - self._span.start
        indices = np.unique(np.concatenate([prompted, output, biased]))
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
    drafts = [tokens[-1] for tokens in snapshot.drafts.values()]
    records["depth"][rows] = depths
    drafts_of_slot = np.bincount(rows - depths, minlength=len(records))
    records["proposed"] = np.where(records["patched"], drafts_of_slot, 0)
    # A row after drafts adds only its last one, and points back to its slot's first.
    sizes = records["arrivals"] + (records["depth"] > 0)
    records["new_tokens"] = first + np.cumsum(sizes) - sizes - np.maximum(records["depth"] - 1, 0)
    return np.insert(arrivals, np.cumsum(records["arrivals"])[rows], drafts)
