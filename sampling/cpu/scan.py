"""The one full read that every row needs: penalties, block maxima, the peak, and broken logits."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, load, pointer, prefetch, store
from samplepool.sampling.cpu.rows import BLOCK, Table, read
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, max_lanes, set_lanes, splat

_AHEAD = 1024  # Hardware prefetchers stop at each page's end.


@kernel
def scan(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    settings: Table,
    slots: Table,
    seen: Table,
    seen_sizes: Table,
    copies: Table,
    peaks: Table,
) -> None:
    """A penalized row is copied to its line of `copies`, and its address then points there."""
    while True:
        row = fetch_add(data(claimed))
        if row >= len(addresses):
            return
        logits = pointer(addresses[row], np.float32)
        if settings[row].penalized:
            copy = data(copies[row])
            for at in range(0, width, LANES):
                prefetch(logits + at + _AHEAD)
                store(copy + at, read(logits, at, width))
            _penalize(copy, seen[slots[row]], seen_sizes[slots[row]], settings[row])
            logits = copy
            addresses[row] = copies[row].ctypes.data
        peak, index = _find_maxima(logits, width, maxima[row])
        peaks[row, 0] = peak
        peaks[row, 1] = first_id + index


@inline
def _penalize(logits: Pointer, seen: Table, size: int, setting: np.record) -> None:
    repetition, presence = setting.repetition_penalty, setting.presence_penalty
    frequency = setting.frequency_penalty
    for entry in range(size):
        index, count = seen[0, entry], np.float32(seen[1, entry])
        logit = logits[index]
        # One of the two terms is 0. A branch on the sign would be mispredicted half the time.
        positive, negative = max(logit, np.float32(0)), min(logit, np.float32(0))
        penalized = positive / repetition + negative * repetition - frequency * count
        logits[index] = penalized - presence * min(count, np.float32(1))


@inline
def _find_maxima(logits: Pointer, width: int, maxima: Table) -> tuple[np.float32, int]:
    peak, peak_block = np.float32(-np.inf), 0
    sound = splat(peak) < np.inf
    for block in range(len(maxima)):
        start = block * BLOCK
        largest = splat(np.float32(-np.inf))
        if start + BLOCK <= width:
            for offset in range(0, BLOCK, LANES):
                prefetch(logits + start + offset + _AHEAD)
                values = load(logits + start + offset)
                sound &= values < np.inf
                largest = maximum(values, largest)
        else:
            for at in range(start, width, LANES):
                values = read(logits, at, width)
                sound &= values < np.inf
                largest = maximum(values, largest)
        maxima[block] = top = max_lanes(largest)
        if top > peak:
            peak, peak_block = top, block
    if set_lanes(sound) != ALL_LANES:
        return np.float32(np.inf), 0
    at = peak_block * BLOCK
    while at < width and logits[at] < peak:
        at += 1
    return peak, at
