"""The one full read that every row needs: edits, block maxima, the peak, and broken logits."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.kernels.edits import STALE, adjust, apply_mask, is_edited
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table, any_row, prefetch_block, read
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import Pointer, data, load, pointer, store
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, Vector, max_lanes, set_lanes, splat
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
        source = pointer(addresses[row], np.float32)
        setting = settings[row]
        edit = edits[row]
        is_copied = is_edited(setting, edit) and not edit.in_place
        if is_copied:
            addresses[row] = copies[row].ctypes.data
        logits = pointer(addresses[row], np.float32)
        if edit.mask:
            apply_mask(source, logits, width, first_id, edit)
            source = logits
            is_copied = False
        # The bias and penalties touch scattered tokens, so they wait until the row is in the cache.
        peak, index = find_maxima(source, width, maxima[row], logits, is_copied)
        if setting.needs & PENALTIES or edit.bias_count:
            if peak == np.inf:
                maxima[row] = STALE
            # The slot of a row without penalties may lie past the end of `seen`.
            slot = slots[row] if setting.needs & PENALTIES else 0
            tops = data(maxima[row])
            adjust(logits, tops, width, first_id, setting, edit, seen[slot], seen_sizes[slot])
            peak, index = _refresh_maxima(logits, width, maxima[row])
        peaks[row, 0] = peak
        peaks[row, 1] = first_id + index


@routine
def find_maxima(
    logits: Pointer, width: int, maxima: Table, copy: Pointer, is_copied: bool
) -> tuple[np.float32, int]:
    """Fill in `maxima`. Return the largest logit and its first index, or +inf for a broken row.

    With `is_copied`, the same pass writes the row to `copy`, which has room for whole blocks.
    """
    peak = np.float32(-np.inf)
    peak_block = 0
    valid = splat(peak) < np.inf
    for block in range(len(maxima)):
        start = block * BLOCK
        prefetch_block(logits, start)
        if is_copied:
            prefetch_block(copy, start)
        top, valid = _block_maximum(logits, start, width, valid, copy, is_copied)
        maxima[block] = top
        if top > peak:
            peak = top
            peak_block = block
    return _locate(logits, width, peak, peak_block, valid)


@routine
def _refresh_maxima(logits: Pointer, width: int, maxima: Table) -> tuple[np.float32, int]:
    """As `find_maxima`, but it reads only the blocks whose maximum is STALE."""
    peak = np.float32(-np.inf)
    peak_block = 0
    valid = splat(peak) < np.inf
    for block in range(len(maxima)):
        if maxima[block] == STALE:
            top, valid = _block_maximum(logits, block * BLOCK, width, valid, logits, False)
            maxima[block] = top
        if maxima[block] > peak:
            peak = maxima[block]
            peak_block = block
    return _locate(logits, width, peak, peak_block, valid)


@inline
def _block_maximum(
    logits: Pointer, start: int, width: int, valid: Vector, copy: Pointer, is_copied: bool
) -> tuple[np.float32, Vector]:
    """Also returns `valid`, less the lanes in which the block has a NaN or +inf."""
    largest = splat(np.float32(-np.inf))
    is_whole = start + BLOCK <= width
    for offset in range(0, BLOCK, LANES):
        values = load(logits + start + offset) if is_whole else read(logits, start + offset, width)
        if is_copied:
            store(copy + start + offset, values)
        valid &= values < np.inf
        largest = maximum(values, largest)
    return max_lanes(largest), valid


@inline
def _locate(
    logits: Pointer, width: int, peak: np.float32, block: int, valid: Vector
) -> tuple[np.float32, int]:
    if set_lanes(valid) != ALL_LANES:
        return np.float32(np.inf), 0
    at = block * BLOCK
    while at < width and logits[at] < peak:
        at += 1
    return peak, at
