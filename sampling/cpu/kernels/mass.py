"""Sums of fixed-point masses: over a prefix of the ranking, and by digit for radix selection."""

import numpy as np

from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.kernels.rows import (
    AHEAD,
    BLOCK,
    LIMB_BITS,
    Table,
    any_row,
    block_mass,
    distance_of,
    inside,
    join_limbs,
    log2_scale,
    mass_limbs,
    next_row,
    prefetch_block,
    read,
    read_block,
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

ZERO_MASS_BELOW = -42.0  # A score in base 2 below this rounds to a mass of 0.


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
    """Write each active row's mass from its floor up, and the part of that inside its cutoff.

    Within a block the two limbs of the masses add up in 32-bit lanes, which are twice as many as
    64-bit ones. They are joined once a block.
    """
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        scale = log2_scale(temperatures[row])
        peak = peak_logits[row]
        floor = floors[row]
        least = least_logits[row]
        negligible = max(floor, peak + ZERO_MASS_BELOW / scale)
        total = inner = splat(np.int64(0))
        for block in range(maxima.shape[1]):
            if maxima[row, block] < negligible:
                continue
            prefetch_block(logits, block * BLOCK)
            if maxima[row, block] < least:
                total += block_mass(read_block(logits, block * BLOCK, width), floor, peak, scale)
                continue
            total_high = total_low = inner_high = inner_low = splat(np.int32(0))
            for offset in range(0, BLOCK, LANES):
                at = block * BLOCK + offset
                values = read(logits, at, width)
                high, low = mass_limbs(values, peak, scale)
                high = where(values >= floor, high, 0)
                low = where(values >= floor, low, 0)
                total_high = total_high + high
                total_low = total_low + low
                kept = inside(values, lane_numbers() + (first_id + at), least, last_ids[row])
                inner_high += where(kept, high, 0)
                inner_low += where(kept, low, 0)
            total += join_limbs(total_high, total_low)
            inner += join_limbs(inner_high, inner_low)
        out[row, 0] = sum_lanes(total)
        out[row, 1] = sum_lanes(inner)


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
    centers: Table,
    scratch: Table,
    totals: Table,
) -> None:
    """Write each row's running totals by digit, as `protocols.SliceRows.histogram` describes.

    `centers` is empty if there are none. Vector code finds a block's digits and masses and leaves
    them in `scratch`, which is [rows, 3, BLOCK] of int32. A scalar loop then adds only the matching
    tokens to their bins.
    """
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        scale = log2_scale(temperatures[row])
        peak = peak_logits[row]
        floor = floors[row]
        prefix = prefixes[row]
        bins = data(totals[row])
        digits = data(scratch[row, 0])
        highs = data(scratch[row, 1])
        lows = data(scratch[row, 2])
        for digit in range(1 << bits):
            bins[digit] = 0
        for block in range(maxima.shape[1]):
            if maxima[row, block] == -np.inf or (maxima[row, block] < floor and not len(centers)):
                continue
            hits = 0
            for offset in range(0, BLOCK, LANES):
                prefetch(logits + block * BLOCK + offset + AHEAD)
                # The sum turns -0.0 into 0.0, so that the two get one key.
                values = read(logits, block * BLOCK + offset, width) + 0.0
                if len(centers):
                    values = 0 - distance_of(values, peak, centers[row])
                signed = view(values, np.int32)
                leading = view(where(signed < 0, signed, signed ^ 0x7FFFFFFF), np.uint32)
                leading >>= 32 - known - bits
                hits |= set_lanes((values >= floor) & ((leading >> bits) == prefix)) << offset
                store(digits + offset, view(leading & ((1 << bits) - 1), np.int32))
            if hits and by_mass:
                for offset in range(0, BLOCK, LANES):
                    high, low = mass_limbs(read(logits, block * BLOCK + offset, width), peak, scale)
                    store(highs + offset, high)
                    store(lows + offset, low)
            while hits:
                at = lowest_bit(hits)
                hits &= hits - 1
                amount = (np.int64(highs[at]) << LIMB_BITS) + lows[at] if by_mass else 1
                bins[digits[at]] += amount
        running = 0
        for digit in range(1 << bits):
            running += bins[digit]
            bins[digit] = running
