"""How the sampler's kernels read a row: in blocks, skipping those whose maximum is too small.

Every kernel starts with the same arguments:
  claimed    [1] the counter from which threads claim rows
  addresses  [rows] where each row's processed logits lie
  maxima     [rows, blocks] the largest logit of each block
  width      how many logits of a row can be drawn
  first_id   the id of a row's first logit
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline
from samplepool.sampling.cpu.maths import LOG2_E, exp2, maximum
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, load, load_first, prefetch
from samplepool.sampling.cpu.simd import LANES, Vector, convert, fma, splat, where

BLOCK = 4 * LANES
AHEAD = 1024  # How many logits ahead to prefetch. Hardware prefetchers stop at each page's end.
LIMB_BITS = 20  # A mass is exp(score) * 2**40, in two limbs that add up in 32-bit lanes.
_LIMB = float(2**LIMB_BITS)

Table = NDArray[Any]
Block = tuple[Vector, Vector, Vector, Vector]


@inline
def any_row(claimed: Table, rows: int) -> int:
    """Claim a row that no other thread has, or return -1 when none is left."""
    row: int = fetch_add(data(claimed))
    return row if row < rows else -1


@inline
def next_row(claimed: Table, active: Table) -> int:
    """As `any_row`, among the rows for which `active` is not 0."""
    while True:
        row = any_row(claimed, len(active))
        if row < 0 or active[row]:
            return row


@inline
def read(logits: Pointer, at: int, width: int) -> Vector:
    """The logits from `at`, with -inf past the row's end."""
    if at + LANES <= width:
        return load(logits + at)
    return load_first(logits + at, width - at, -np.inf)


@inline
def read_block(logits: Pointer, at: int, width: int) -> Block:
    """As `read`, for a whole block. Code on these has no branch, so its four chains overlap."""
    start = logits + at
    if at + BLOCK <= width:
        return load(start), load(start + LANES), load(start + 2 * LANES), load(start + 3 * LANES)
    return (
        read(logits, at, width),
        read(logits, at + LANES, width),
        read(logits, at + 2 * LANES, width),
        read(logits, at + 3 * LANES, width),
    )


@inline
def prefetch_block(logits: Pointer, at: int) -> None:
    for offset in range(0, BLOCK, LANES):
        prefetch(logits + at + offset + AHEAD)


@inline
def inside(logits: Vector, token_ids: Vector, least: float, last_id: int) -> Vector:
    """Which tokens a Cutoff keeps."""
    return (logits > least) | ((logits == least) & (token_ids <= last_id))


@inline
def distance_of(logits: Vector, peak: float, center: float) -> Vector:
    """How far the logits' gaps to the peak are from `center`."""
    difference = logits - peak - center
    return maximum(difference, 0 - difference)


@inline
def log2_scale(temperature: float) -> np.float32:
    """Turns a logit's distance from the peak into a score in base 2."""
    return np.float32(LOG2_E / temperature)


@inline
def weight_of(logits: Vector, peak: np.float32, scale: np.float32) -> Vector:
    """exp(score). It is never under 2**-64, which still rounds to a mass of 0."""
    return exp2(maximum((logits - peak) * scale, splat(np.float32(-64))))


@inline
def limbs_of(weight: Vector) -> tuple[Vector, Vector]:
    """Weights from 0 to 1 as masses, in the int32 limbs of high * 2**LIMB_BITS + low."""
    scaled = weight * _LIMB
    high = convert(scaled, np.int32)
    return high, convert(fma(scaled - convert(high, np.float32), _LIMB, 0.5), np.int32)


@inline
def mass_limbs(logits: Vector, peak: np.float32, scale: np.float32) -> tuple[Vector, Vector]:
    return limbs_of(weight_of(logits, peak, scale))


@inline
def block_mass(block: Block, floor: np.float32, peak: np.float32, scale: np.float32) -> Vector:
    """Lane by lane, the mass of a block's logits of at least `floor`."""
    first, second, third, fourth = block
    weights = (
        where(first >= floor, weight_of(first, peak, scale), 0),
        where(second >= floor, weight_of(second, peak, scale), 0),
        where(third >= floor, weight_of(third, peak, scale), 0),
        where(fourth >= floor, weight_of(fourth, peak, scale), 0),
    )
    high_0, low_0 = limbs_of(weights[0])
    high_1, low_1 = limbs_of(weights[1])
    high_2, low_2 = limbs_of(weights[2])
    high_3, low_3 = limbs_of(weights[3])
    return join_limbs(high_0 + high_1 + high_2 + high_3, low_0 + low_1 + low_2 + low_3)


@inline
def join_limbs(high: Vector, low: Vector) -> Vector:
    return (convert(high, np.int64) << LIMB_BITS) + convert(low, np.int64)
