"""Write bfloat16 quads in the COMPACT format. formats.py describes it, and reads it."""

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.memory import Pointer, data, load, store
from samplepool.sampling.cpu.simd import ALL_LANES, LANES, Vector, lane, set_lanes
from samplepool.workers.cpu.kernels.formats import BOTH, ESCAPE, GAPS, LOW, QUAD, SIGN

Words = NDArray[np.uint32]

_EXPONENT_SHIFT, _SPAN = 7, 16
_BELOW_MEAN = 10.3  # Small weights thin out far more slowly than large ones.
_SAMPLE_STEP = 13


def choose_bases(quads: Words) -> tuple[Words, float]:
    """For [panels, quads, 4, 16] words: each panel's base, and roughly the share of rare quads."""
    exponents = quads[:, ::_SAMPLE_STEP].view(np.uint16) >> _EXPONENT_SHIFT & 0xFF
    least = np.rint(exponents.mean((1, 2, 3)) - _BELOW_MEAN).clip(0, 256 - _SPAN).astype(np.uint16)
    is_rare = (exponents - least[:, None, None, None]).max((2, 3)) >= _SPAN  # Lower ones wrap.
    return (least.astype(np.uint32) << _EXPONENT_SHIFT) * np.uint32(BOTH), float(is_rare.mean())


@kernel
def compact(quads: Words, bases: Words, planes: Words, is_rare: NDArray[np.bool_]) -> None:
    """Fill [planes, vectors, 16]. Rare quads are marked, and numbered in order."""
    rare = 0
    for index in range(is_rare.size):
        panel, within = divmod(index, quads.shape[1])
        lines, base = data(quads[panel, within]), bases[panel]
        first, second = _relative(lines, 0, base), _relative(lines, 1, base)
        third, fourth = _relative(lines, 2, base), _relative(lines, 3, base)
        fits = set_lanes((first | second | third | fourth) & ~(SIGN | LOW) == 0) == ALL_LANES
        first |= _moved(fourth, GAPS[0])
        row, plane = divmod((QUAD - 1) * index, len(planes))
        store(data(planes[plane, row]), first)
        store(data(planes[plane + 1, row]), second | _moved(fourth, GAPS[1]))
        store(data(planes[plane + 2, row]), third | _moved(fourth, GAPS[2]))
        is_rare[panel, within] = not fits or lane(first, 0) == ESCAPE
        if is_rare[panel, within]:
            planes[plane, row, 0], planes[plane, row, 1] = ESCAPE, rare
            rare += 1


@inline
def _relative(lines: Pointer, line: int, base: int) -> Vector:
    """An exponent outside the span leaves a bit set in the gap."""
    words = load(lines + line * LANES)
    # With the signs set, neither half borrows from the other, and one below the base loses its own.
    distances = ((words | SIGN) - base) ^ SIGN
    return (distances & ~SIGN) | ((distances & SIGN) >> 1) | (words & SIGN)


@inline
def _moved(fourth: Vector, gap: tuple[int, int]) -> Vector:
    mask, left = gap
    return ((fourth & mask) << left) | ((fourth & mask) >> (32 - left))
