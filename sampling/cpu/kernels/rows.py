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
from samplepool.sampling.cpu.memory import Pointer, data, fetch_add, load, load_first
from samplepool.sampling.cpu.simd import LANES, Vector, convert, fma, splat

BLOCK = 4 * LANES
AHEAD = 1024  # How many logits ahead to prefetch. Hardware prefetchers stop at each page's end.
LIMB_BITS = 20  # A mass is exp(score) * 2**40, in two limbs that add up in 32-bit lanes.
_LIMB = float(2**LIMB_BITS)

Table = NDArray[Any]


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
def inside(logits: Vector, token_ids: Vector, least: float, last_id: int) -> Vector:
    """Which tokens a Cutoff keeps."""
    return (logits > least) | ((logits == least) & (token_ids <= last_id))


@inline
def log2_scale(temperature: float) -> np.float32:
    """Turns a logit's distance from the peak into a score in base 2."""
    return np.float32(LOG2_E / temperature)


@inline
def mass_limbs(logits: Vector, peak: float, scale: np.float32) -> tuple[Vector, Vector]:
    """The tokens' masses, as the int32 limbs of high * 2**LIMB_BITS + low."""
    weight = exp2(maximum((logits - peak) * scale, splat(np.float32(-64))))
    high = convert(weight * _LIMB, np.int32)
    rest = fma(convert(high, np.float32), -1 / _LIMB, weight)
    return high, convert(fma(rest, _LIMB * _LIMB, 0.5), np.int32)


@inline
def join_limbs(high: Vector, low: Vector) -> Vector:
    return (convert(high, np.int64) << LIMB_BITS) + convert(low, np.int64)
