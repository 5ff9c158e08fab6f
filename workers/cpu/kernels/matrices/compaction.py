"""Write bfloat16 quads in the COMPACT format. formats.py describes it, and reads it."""

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.memory import Pointer, data, load, store
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, Vector, lane, set_lanes
from samplepool.workers.cpu.kernels.matrices.formats import BOTH, ESCAPE, GAPS, LOW, QUAD, SIGN

Words = NDArray[np.uint32]

_EXPONENT_SHIFT = 7  # The bits of a bfloat16's mantissa.
_SPAN = 16  # How many exponents a panel can store, from its base up.
# The base lies this far below the mean exponent. The span is not centred, since small weights
# thin out far more slowly than large ones.
_BELOW_MEAN = 10.3
_SAMPLE_STEP = 13  # The bases are chosen from every 13th quad.


def choose_bases(quads: Words) -> tuple[Words, float]:
    """For [panels, quads, 4, 16] words: each panel's base, and roughly the share of rare quads."""
    exponents = quads[:, ::_SAMPLE_STEP].view(np.uint16) >> _EXPONENT_SHIFT & 0xFF
    least = np.rint(exponents.mean((1, 2, 3)) - _BELOW_MEAN).clip(0, 256 - _SPAN).astype(np.uint16)
    is_rare = (exponents - least[:, None, None, None]).max((2, 3)) >= _SPAN  # Lower ones wrap.
    return (least.astype(np.uint32) << _EXPONENT_SHIFT) * np.uint32(BOTH), float(is_rare.mean())


@kernel
def compact(quads: Words, bases: Words, planes: Words, is_rare: NDArray[np.bool_]) -> None:
    """Write the quads into `planes`, of [planes, vectors, 16], in three vectors each.

    A quad that does not fit is marked in `is_rare`, and gets ESCAPE and its number among the rare
    ones in place of its first two words.
    """
    rare = 0
    for index in range(is_rare.size):
        panel, within = divmod(index, quads.shape[1])
        lines = data(quads[panel, within])
        base = bases[panel]
        first = _relative(lines, 0, base)
        second = _relative(lines, 1, base)
        third = _relative(lines, 2, base)
        fourth = _relative(lines, 3, base)
        fits = set_lanes((first | second | third | fourth) & ~(SIGN | LOW) == 0) == ALL_LANES
        first |= _moved(fourth, GAPS[0])
        row, plane = divmod((QUAD - 1) * index, len(planes))
        store(data(planes[plane, row]), first)
        store(data(planes[plane + 1, row]), second | _moved(fourth, GAPS[1]))
        store(data(planes[plane + 2, row]), third | _moved(fourth, GAPS[2]))
        is_rare[panel, within] = not fits or lane(first, 0) == ESCAPE
        if is_rare[panel, within]:
            planes[plane, row, 0] = ESCAPE
            planes[plane, row, 1] = rare
            rare += 1


@inline
def _relative(lines: Pointer, line: int, base: int) -> Vector:
    """A line with the base taken from its exponents. One outside the span sets a bit in the gap."""
    words = load(lines + line * LANES)
    # With the signs set, neither half borrows from the other, and one below the base loses its own.
    distances = ((words | SIGN) - base) ^ SIGN
    return (distances & ~SIGN) | ((distances & SIGN) >> 1) | (words & SIGN)


@inline
def _moved(fourth: Vector, gap: tuple[int, int]) -> Vector:
    """The bits of the fourth line that belong in one vector's gap, rotated into it."""
    mask, left = gap
    return ((fourth & mask) << left) | ((fourth & mask) >> (32 - left))
