"""Top-p for a sampler that holds whole rows, and so can stop as soon as it has the answer."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.kernels.mass import ZERO_MASS_BELOW
from samplepool.sampling.cpu.kernels.rows import (
    BLOCK,
    Table,
    any_row,
    block_mass,
    inside,
    log2_scale,
    next_row,
    prefetch_block,
    read,
    read_block,
    weight_of,
)
from samplepool.sampling.cpu.maths import ceil_div
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, pointer
from samplepool.sampling.cpu.simd import (
    LANES,
    Vector,
    count_bits,
    lane_numbers,
    lowest_bit,
    set_lanes,
    splat,
    sum_lanes,
    where,
)

Float = np.float32

SAMPLE = 512  # How many of a row's logits are looked at to guess where its nucleus ends.
_GUESS_ROUNDS = 8
_GUESS_MARGIN = 1.5  # The factor by which a guess allows for a sample's mass to be off.
# Sums of floats differ from those of integer masses by far less than these.
_RELATIVE_ERROR = 1e-4
_ABSOLUTE_ERROR = 1e-5
_INFINITY = np.float32(np.inf)


@kernel
def surely_inside(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    temperatures: Table,
    peak_logits: Table,
    shares: Table,
    least_logits: Table,
    last_ids: Table,
    active: Table,
    sure: Table,
) -> None:
    """Set `sure` where a row's cutoff is certain to hold less than its share of the whole mass.

    The block maxima bound the weight inside the cutoff from above, and the rest from below. Each
    block that is read tightens the bounds, and most rows are settled after a few.
    """
    blocks = maxima.shape[1]
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        scale = log2_scale(temperatures[row])
        peak = peak_logits[row]
        least = least_logits[row]
        most_inner = _ABSOLUTE_ERROR
        least_rest = -_ABSOLUTE_ERROR
        for at in range(0, blocks, LANES):
            tops = read(data(maxima[row]), at, blocks)
            weights = weight_of(tops, peak, scale)
            most_inner += BLOCK * np.float64(sum_lanes(where(tops >= least, weights, 0)))
            least_rest += sum_lanes(where(tops >= least, 0, weights))
        # Subtracting from these sums must not leave less than their rounding errors.
        most_inner *= 1 + _RELATIVE_ERROR
        least_rest *= 1 - _RELATIVE_ERROR
        odds = (1 - shares[row]) / shares[row] * (1 + _RELATIVE_ERROR)
        for step in range(2 * blocks):  # First the blocks that reach the cutoff, then the others.
            block = step if step < blocks else step - blocks
            top = maxima[row, block]
            if (top >= least) != (step < blocks):
                continue
            if most_inner * odds < least_rest:
                break
            prefetch_block(logits, block * BLOCK)
            inner = rest = splat(np.float32(0))
            for at in range(block * BLOCK, (block + 1) * BLOCK, LANES):
                values = read(logits, at, width)
                weights = weight_of(values, peak, scale)
                kept = inside(values, lane_numbers() + (first_id + at), least, last_ids[row])
                inner += where(kept, weights, 0)
                rest += where(kept, 0, weights)
            top_weight = np.float64(sum_lanes(weight_of(splat(top), peak, scale))) / LANES
            if top >= least:
                most_inner += sum_lanes(inner) - BLOCK * top_weight
                least_rest += sum_lanes(rest)
            else:
                least_rest += sum_lanes(rest) - top_weight
        sure[row] = most_inner * odds < least_rest


@kernel
def find_end(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    temperatures: Table,
    peak_logits: Table,
    floors: Table,
    shares: Table,
    threads: Table,
    buffers: Table,
    ends: Table,
    found: Table,
) -> None:
    """Find the shortest prefix that has each row's share of the mass from its floor up.

    `ends` gets the prefix's last logit. `found` is [rows, 2]: the prefix's mass, and how many
    tokens with that logit it keeps, or 0 if it keeps them all. Each thread counts itself in
    `threads`, and so takes one of `buffers`, which have room for a row and for SAMPLE logits.

    After one pass for the total, a sample suggests a small part of the row that has the end. That
    part is copied out and searched by quickselect. A wrong guess costs time and changes nothing.
    """
    buffer = data(buffers[fetch_add(data(threads))])
    while True:
        row = any_row(claimed, len(addresses))
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        tops = data(maxima[row])
        scale = log2_scale(temperatures[row])
        peak = peak_logits[row]
        weightless = np.nextafter(np.float32(peak + ZERO_MASS_BELOW / scale), -_INFINITY)
        floor = max(floors[row], weightless)
        total = _mass(logits, width, tops, True, floor, peak, scale)
        target = min(int(np.ceil(total * shares[row])), total)

        pivot, is_above = _guess(logits, width, floor, peak, scale, total - target, buffer)
        size = 0
        missing = target  # The mass that the prefix takes from the logits in the buffer.
        for _ in range(2):
            least = pivot if is_above else floor
            size = _copy(logits, width, tops, True, least, _INFINITY if is_above else pivot, buffer)
            mass = _mass(buffer, size, tops, False, floor, peak, scale)
            missing = target if is_above else target - (total - mass)
            if 0 < missing <= mass:
                break
            is_above = not is_above

        end, missing, ties = _quickselect(buffer, size, missing, peak, scale)
        each = _mass_of_one(end, peak, scale)
        wanted = ceil_div(missing, each)
        ends[row] = end
        found[row, 0] = target - missing + wanted * each
        found[row, 1] = wanted if wanted < ties else 0


@routine
def _guess(
    logits: Pointer, width: int, floor: Float, peak: Float, scale: Float, rest: int, sample: Pointer
) -> tuple[Float, bool]:
    """A logit, and whether the prefix that leaves out the mass `rest` likely ends at or above it.

    It is chosen so that few logits lie on that side. What top-p leaves out is made of light
    tokens, so a sample estimates it well even where a few heavy ones make up the total.
    """
    if width < 4 * SAMPLE:
        return floor, True
    low = peak
    high = floor
    for index in range(SAMPLE):
        value = logits[index * (width // SAMPLE)]
        sample[index] = value
        high = max(high, value)
        low = min(low, value if value >= floor else peak)
    if low > high:
        return floor, True
    expected = rest / (width / SAMPLE)
    lower, _ = _bracket(sample, floor, low, high, peak, scale, expected / _GUESS_MARGIN)
    _, upper = _bracket(sample, floor, low, high, peak, scale, expected * _GUESS_MARGIN)
    above = 0
    below = 0
    for index in range(SAMPLE):
        above += sample[index] >= lower
        below += floor <= sample[index] < upper
    return (lower, True) if above <= below else (upper, False)


@routine
def _bracket(
    sample: Pointer, floor: Float, low: Float, high: Float, peak: Float, scale: Float, rest: float
) -> tuple[Float, Float]:
    """Bisect for the logit below which the sample has the mass `rest`."""
    total = _mass(sample, SAMPLE, sample, False, floor, peak, scale)
    for _ in range(_GUESS_ROUNDS):
        middle = max(low, np.float32(low / 2 + high / 2))
        if total - _mass(sample, SAMPLE, sample, False, middle, peak, scale) <= rest:
            low = middle
        else:
            high = middle
    return low, high


@routine
def _quickselect(
    values: Pointer, size: int, missing: int, peak: Float, scale: Float
) -> tuple[Float, int, int]:
    """The logit at which the mass from the top reaches `missing`. It overwrites `values`.

    Also returns how much is still missing above that logit, and how many values equal it.
    """
    state = 1
    while True:
        state = state * 48271 % (2**31 - 1)  # Random pivots, since a row may be sorted.
        pivot = values[state % size]
        larger = np.nextafter(pivot, _INFINITY)
        above = _mass(values, size, values, False, larger, peak, scale)
        if above >= missing:
            size = _copy(values, size, values, False, larger, _INFINITY, values)
            continue
        missing -= above
        ties = 0
        for at in range(0, size, LANES):
            ties += count_bits(set_lanes(read(values, at, size) == pivot))
        tied_mass = ties * _mass_of_one(pivot, peak, scale)
        if tied_mass >= missing or ties == size:
            return pivot, missing, ties
        missing -= tied_mass
        size = _copy(values, size, values, False, -_INFINITY, pivot, values)


@routine
def _mass(
    values: Pointer, size: int, tops: Pointer, skips: bool, floor: Float, peak: Float, scale: Float
) -> int:
    """The mass of the values of at least `floor`. With `skips`, `tops` are their block maxima."""
    total = splat(np.int64(0))
    for block in range(ceil_div(size, BLOCK)):
        if not (skips and tops[block] < floor):
            prefetch_block(values, block * BLOCK)
            total += block_mass(read_block(values, block * BLOCK, size), floor, peak, scale)
    mass: int = sum_lanes(total)
    return mass


@routine
def _mass_of_one(logit: Float, peak: Float, scale: Float) -> int:
    values = splat(logit)
    mass: int = sum_lanes(block_mass((values, values, values, values), logit, peak, scale))
    return mass // BLOCK


@routine
def _copy(
    values: Pointer, size: int, tops: Pointer, skips: bool, least: Float, limit: Float, out: Pointer
) -> int:
    """Copy the values from `least` to below `limit` to `out`, which may be `values`; count them."""
    count = 0
    for block in range(ceil_div(size, BLOCK)):
        if skips and tops[block] < least:
            continue
        start = block * BLOCK
        first, second, third, fourth = read_block(values, start, size)
        hits = _between(first, least, limit) | _between(second, least, limit) << LANES
        hits |= _between(third, least, limit) << 2 * LANES
        hits |= _between(fourth, least, limit) << 3 * LANES
        if start + BLOCK > size:
            hits &= (1 << (size - start)) - 1
        while hits:
            out[count] = values[start + lowest_bit(hits)]
            hits &= hits - 1
            count += 1
    return count


@inline
def _between(values: Vector, least: Float, limit: Float) -> int:
    lanes: int = set_lanes((values >= least) & (values < limit))
    return lanes
