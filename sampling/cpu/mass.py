"""Sums of fixed-point masses: over a prefix of the ranking, and by digit for radix selection."""

import numpy as np

from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.memory import pointer, prefetch
from samplepool.sampling.cpu.rows import (
    BLOCK,
    Table,
    inside,
    join_limbs,
    log2_scale,
    mass_limbs,
    next_row,
    read,
)
from samplepool.sampling.cpu.simd import (
    LANES,
    convert,
    lane,
    lane_numbers,
    lowest_bit,
    set_lanes,
    splat,
    sum_lanes,
    view,
    where,
)
from samplepool.sampling.primitives import DIGIT_BITS, ID_DIGITS, VALUE_DIGITS

_WEIGHTLESS = -42.0  # A score in base 2 below this rounds to a mass of 0.


@kernel
def masses(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    settings: Table,
    peak_logits: Table,
    floors: Table,
    least_logits: Table,
    last_ids: Table,
    active: Table,
    out: Table,
) -> None:
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits, scale = pointer(addresses[row], np.float32), log2_scale(settings[row].temperature)
        peak, floor, least = peak_logits[row], floors[row], least_logits[row]
        negligible = max(floor, peak + _WEIGHTLESS / scale)
        total = inner = splat(np.int64(0))
        for block in range(maxima.shape[1]):
            if maxima[row, block] < negligible:
                continue
            reaches_inner = maxima[row, block] >= least
            total_high = total_low = inner_high = inner_low = splat(np.int32(0))
            for offset in range(0, BLOCK, LANES):
                at = block * BLOCK + offset
                prefetch(logits + at + 16 * BLOCK)
                values = read(logits, at, width)
                high, low = mass_limbs(values, peak, scale)
                high, low = where(values >= floor, high, 0), where(values >= floor, low, 0)
                total_high, total_low = total_high + high, total_low + low
                if reaches_inner:
                    kept = inside(values, lane_numbers() + (first_id + at), least, last_ids[row])
                    inner_high += where(kept, high, 0)
                    inner_low += where(kept, low, 0)
            total += join_limbs(total_high, total_low)
            if reaches_inner:
                inner += join_limbs(inner_high, inner_low)
        out[row, 0], out[row, 1] = sum_lanes(total), sum_lanes(inner)


@kernel
def histogram(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    settings: Table,
    peak_logits: Table,
    floors: Table,
    digits: Table,
    active: Table,
    by_mass: bool,
    bins: Table,
) -> None:
    known = digits.shape[1]
    unknown_bits = (VALUE_DIGITS + ID_DIGITS - known) * DIGIT_BITS
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits, scale = pointer(addresses[row], np.float32), log2_scale(settings[row].temperature)
        prefix = 0
        for index in range(known):
            prefix = prefix << DIGIT_BITS | digits[row, index]
        for at in range(0, width, LANES):
            if maxima[row, at // BLOCK] < floors[row]:
                continue
            values = read(logits, at, width) + 0.0  # -0.0 ranks with 0.0.
            bits = view(values, np.int32)
            falling = convert(where(bits < 0, bits, bits ^ 0x7FFFFFFF), np.int64) & 0xFFFFFFFF
            indices = lane_numbers() + at
            keys = falling << ID_DIGITS * DIGIT_BITS | convert(indices + first_id, np.int64)
            counted = (values >= floors[row]) & (indices < width)
            hits = set_lanes(counted & (keys >> unknown_bits == prefix))
            if not hits:
                continue
            amounts = splat(np.int64(1))
            if by_mass:
                high, low = mass_limbs(values, peak_logits[row], scale)
                amounts = join_limbs(high, low)
            next_digits = keys >> (unknown_bits - DIGIT_BITS) & (2**DIGIT_BITS - 1)
            while hits:
                index = lowest_bit(hits)
                hits &= hits - 1
                bins[row, lane(next_digits, index)] += lane(amounts, index)
