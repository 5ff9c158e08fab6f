"""Sums of fixed-point masses: over a prefix of the ranking, and by digit for radix selection."""

import numpy as np

from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.kernels.rows import (
    AHEAD,
    BLOCK,
    LIMB_BITS,
    Table,
    any_row,
    inside,
    join_limbs,
    log2_scale,
    mass_limbs,
    next_row,
    read,
)
from samplepool.sampling.cpu.memory import data, pointer, prefetch, store
from samplepool.sampling.cpu.simd import (
    LANES,
    lane_numbers,
    lowest_bit,
    set_lanes,
    splat,
    sum_lanes,
    view,
    where,
)

_WEIGHTLESS = -42.0  # A score in base 2 below this rounds to a mass of 0.


@kernel
def masses(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    temperatures: Table,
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
        logits, scale = pointer(addresses[row], np.float32), log2_scale(temperatures[row])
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
                prefetch(logits + at + AHEAD)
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
    temperatures: Table,
    peak_logits: Table,
    floors: Table,
    prefixes: Table,
    known: int,
    bits: int,
    by_mass: bool,
    scratch: Table,
    totals: Table,
) -> None:
    """`scratch` is [rows, 3, BLOCK] of int32. A block's bins and amounts wait there."""
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits, scale = pointer(addresses[row], np.float32), log2_scale(temperatures[row])
        peak, floor, prefix, bins = peak_logits[row], floors[row], prefixes[row], data(totals[row])
        digits, highs, lows = data(scratch[row, 0]), data(scratch[row, 1]), data(scratch[row, 2])
        for digit in range(1 << bits):
            bins[digit] = 0
        for block in range(maxima.shape[1]):
            if maxima[row, block] < floor:
                continue
            hits = 0
            for offset in range(0, BLOCK, LANES):
                prefetch(logits + block * BLOCK + offset + AHEAD)
                values = read(logits, block * BLOCK + offset, width) + 0.0  # -0.0 ranks with 0.0.
                signed = view(values, np.int32)
                leading = view(where(signed < 0, signed, signed ^ 0x7FFFFFFF), np.uint32)
                leading >>= 32 - known - bits
                hits |= set_lanes((values >= floor) & (leading >> bits == prefix)) << offset
                store(digits + offset, view(leading & (1 << bits) - 1, np.int32))
            if hits and by_mass:
                for offset in range(0, BLOCK, LANES):
                    high, low = mass_limbs(read(logits, block * BLOCK + offset, width), peak, scale)
                    store(highs + offset, high)
                    store(lows + offset, low)
            while hits:
                at = lowest_bit(hits)
                hits &= hits - 1
                bins[digits[at]] += (np.int64(highs[at]) << LIMB_BITS) + lows[at] if by_mass else 1
        running = 0
        for digit in range(1 << bits):
            running += bins[digit]
            bins[digit] = running
