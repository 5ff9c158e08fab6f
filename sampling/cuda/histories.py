"""Keeps the device's lists of seen and biased tokens in step with a batch. edits.py reads them."""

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

MOST_ARRIVALS = 16  # A slot that is further behind gets a new list.
_OUTPUT = attrgetter("output")


class Histories:
    def __init__(self, span: range, slots: int, device: torch.device) -> None:
        self._span = span
        shape = slots, len(span) + 1, ENTRY_WORDS
        self.lists = torch.empty(shape, dtype=torch.int32, device=device)
        self._owners = np.full(slots, None, object)
        self._counted = np.zeros(slots, np.int64)  # How much of the owner's output a list holds.
        self._uncounted = False

    def catch_up(self, step: Snapshot, lines: NDArray[Any]) -> NDArray[np.int32]:
        """Give new rows a list. For the others fill in `lines`, and return the table's news."""
        if self._uncounted:
            self._owners[:] = None
        self._uncounted = True
        lines["patched"] = step.settings["needs"] & (PENALTIES | BIAS)
        lines["slot"] = step.slots
        leading = lines["patched"].copy()
        leading[list(step.drafts)] = False
        rows = np.flatnonzero(leading)
        slots, histories = step.slots[rows], np.fromiter(step.histories, object, len(step))[rows]
        penalized = step.settings["needs"][rows] & PENALTIES != 0
        ends = step.positions[rows] * penalized

        behind = ends - self._counted[slots]
        stale = (self._owners[slots] != histories) | (behind < 0) | (behind > MOST_ARRIVALS)
        for at in np.flatnonzero(stale).tolist():
            with_prompt = penalized[at] and not step.settings["repetition_last"][rows[at]]
            self._rebuild(slots[at], histories[at], with_prompt, ends[at])
        behind[stale] = 0
        self._owners[slots], self._counted[slots] = histories, ends
        lines["arrivals"][rows] = behind

        spans = map(slice, (ends - behind).tolist(), ends.tolist())
        arrivals = chain.from_iterable(map(getitem, map(_OUTPUT, histories), spans))
        return _news(step, lines, np.fromiter(arrivals, np.int32))

    def counted(self) -> None:
        """Says that the last news were launched. A step that is dropped before then loses them."""
        self._uncounted = False

    def _rebuild(self, slot: int, history: History, with_prompt: bool, length: int) -> None:
        prompt, controls = history.prompt if with_prompt else (), history.controls
        parts = prompt, history.output[:length], controls.bias_ids
        prompted, output, biased = (np.array(part, np.int64) - self._span.start for part in parts)
        indices = np.unique(np.concatenate([prompted, output, biased]))
        entries = np.zeros((len(indices), ENTRY_WORDS), np.int32)
        entries[:, 0] = indices
        entries[:, 1] = 2 * np.bincount(indices.searchsorted(output), minlength=len(indices))
        entries[indices.searchsorted(prompted), 1] |= 1
        entries[indices.searchsorted(biased), 2] = controls.bias_values.view(np.int32)
        ours = entries[(indices >= 0) & (indices < len(self._span))]
        upload(np.vstack([[len(ours), 0, 0], ours]), self.lists[slot, : len(ours) + 1])


def _news(step: Snapshot, lines: NDArray[Any], arrivals: NDArray[np.int32]) -> NDArray[np.int32]:
    """Each slot's arrivals, and then its drafts: one for each of its later rows."""
    first = (HEADER_BYTES + lines.nbytes) // 4
    if not step.drafts:
        lines["news"] = first + np.cumsum(lines["arrivals"]) - lines["arrivals"]
        return arrivals
    rows = np.fromiter(step.drafts, np.int64)
    depths = np.fromiter(map(len, step.drafts.values()), np.int64)
    drafts = [tokens[-1] for tokens in step.drafts.values()]
    lines["depth"][rows] = depths
    lines["proposed"] = np.bincount(rows - depths, minlength=len(lines)) * lines["patched"]
    sizes = lines["arrivals"] + (lines["depth"] > 0)
    lines["news"] = first + np.cumsum(sizes) - sizes - np.maximum(lines["depth"] - 1, 0)
    return np.insert(arrivals, np.cumsum(lines["arrivals"])[rows], drafts)
