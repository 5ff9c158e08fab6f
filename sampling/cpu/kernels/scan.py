"""The one full read that every row needs: edits, block maxima, the peak, and broken logits."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.kernels.edits import edit, is_edited
from samplepool.sampling.cpu.kernels.rows import AHEAD, BLOCK, Table, any_row, read
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import Pointer, load, pointer, prefetch
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, max_lanes, set_lanes, splat
from samplepool.sampling.settings import PENALTIES


@kernel
def scan(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    settings: Table,
    edits: Table,
    slots: Table,
    seen: Table,
    seen_sizes: Table,
    copies: Table,
    peaks: Table,
) -> None:
    """Edit each row, and write its block maxima and its peak.

    Later kernels skip blocks by their maxima, so this is the only pass that reads every logit.
    Unless it is edited in place, an edited row goes to its row of `copies`, and its entry of
    `addresses` then points there.
    """
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        if is_edited(settings[row], edits[row]):
            if not edits[row].in_place:
                addresses[row] = copies[row].ctypes.data
            copy = pointer(addresses[row], np.float32)
            setting = settings[row]
            # The slot of a row without penalties may lie past the end of `seen`.
            slot = slots[row] if setting.needs & PENALTIES else 0
            edit(logits, copy, width, first_id, setting, edits[row], seen[slot], seen_sizes[slot])
            logits = copy
        peak, index = _find_maxima(logits, width, maxima[row])
        peaks[row, 0] = peak
        peaks[row, 1] = first_id + index


@inline
def _find_maxima(logits: Pointer, width: int, maxima: Table) -> tuple[np.float32, int]:
    """Fill in `maxima`. Return the largest logit and its first index, or +inf for a broken row."""
    peak = np.float32(-np.inf)
    peak_block = 0
    valid = splat(peak) < np.inf
    for block in range(len(maxima)):
        start = block * BLOCK
        largest = splat(np.float32(-np.inf))
        if start + BLOCK <= width:
            for offset in range(0, BLOCK, LANES):
                prefetch(logits + start + offset + AHEAD)
                values = load(logits + start + offset)
                valid &= values < np.inf
                largest = maximum(values, largest)
        else:
            for at in range(start, width, LANES):
                values = read(logits, at, width)
                valid &= values < np.inf
                largest = maximum(values, largest)
        top = max_lanes(largest)
        maxima[block] = top
        if top > peak:
            peak = top
            peak_block = block
    if set_lanes(valid) != ALL_LANES:
        return np.float32(np.inf), 0
    at = peak_block * BLOCK
    while at < width and logits[at] < peak:
        at += 1
    return peak, at
