"""The sums behind the adaptive filters, and masking a row down to what one of them keeps."""

import numpy as np

from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.kernels.rows import (
    BLOCK,
    Table,
    any_row,
    distance_of,
    inside,
    join_limbs,
    limbs_of,
    log2_scale,
    next_row,
    read,
    weight_of,
)
from samplepool.sampling.cpu.kernels.scan import find_maxima
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import pointer, store_first
from samplepool.sampling.cpu.simd import (
    LANES,
    convert,
    count_bits,
    lane_numbers,
    max_lanes,
    set_lanes,
    splat,
    sum_lanes,
    where,
)


@kernel
def spread(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    peak_logits: Table,
    scales: Table,
    lowest: Table,
    sums: Table,
) -> None:
    """Write each row's lowest unmasked logit, and the sums that `SliceRows.spread` describes."""
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        scale = scales[row]
        top = peak_logits[row] * scale
        negated = splat(np.float32(-np.inf))
        count = 0
        total = squares = splat(np.int64(0))
        for at in range(0, width, LANES):
            values = read(logits, at, width)
            unmasked = values > -np.inf
            negated = maximum(where(unmasked, 0 - values, -np.inf), negated)
            rounded = convert(where(unmasked, top - values * scale + 0.5, 0), np.int32)
            steps = convert(rounded, np.int64)
            count += count_bits(set_lanes(unmasked))
            total += steps
            squares += steps * steps
        lowest[row] = -max_lanes(negated)
        sums[row, 0] = count
        sums[row, 1] = sum_lanes(total)
        sums[row, 2] = sum_lanes(squares)


@kernel
def moments(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    temperatures: Table,
    peak_logits: Table,
    sums: Table,
) -> None:
    """Write the sums that `SliceRows.moments` describes."""
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        scale = log2_scale(temperatures[row])
        peak = peak_logits[row]
        total = weighted = splat(np.int64(0))
        for block in range(maxima.shape[1]):
            if maxima[row, block] == -np.inf:
                continue
            for at in range(block * BLOCK, (block + 1) * BLOCK, LANES):
                values = read(logits, at, width)
                weights = weight_of(values, peak, scale)
                depths = (peak - values) * scale
                high, low = limbs_of(weights)
                total += join_limbs(high, low)
                high, low = limbs_of(where(depths < 64, weights * depths, 0))
                weighted += join_limbs(high, low)
        sums[row, 0] = sum_lanes(total)
        sums[row, 1] = sum_lanes(weighted)


@kernel
def keep(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    peak_logits: Table,
    least_logits: Table,
    last_ids: Table,
    centers: Table,
    radii: Table,
    active: Table,
    peaks: Table,
) -> None:
    """Mask what is outside each active row's cutoff or band, in place, and scan the row again."""
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        for block in range(maxima.shape[1]):
            if maxima[row, block] == -np.inf:
                continue
            for at in range(block * BLOCK, min((block + 1) * BLOCK, width), LANES):
                values = read(logits, at, width)
                token_ids = lane_numbers() + (first_id + at)
                kept = inside(values, token_ids, least_logits[row], last_ids[row])
                kept &= distance_of(values, peak_logits[row], centers[row]) <= radii[row]
                store_first(logits + at, width - at, where(kept, values, -np.inf))
        peak, index = find_maxima(logits, width, maxima[row], logits, False)
        peaks[row, 0] = peak
        peaks[row, 1] = first_id + index
