"""Turn inputs and weights into the codes and scales of integer_format.py."""

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.maths import maximum
from samplepool.sampling.cpu.memory import Pointer, data, load, store, vector_at
from samplepool.sampling.cpu.simd import (
    LANES,
    Llvm,
    Typed,
    Vector,
    fma,
    lane,
    max_lanes,
    primitive,
    splat,
    sum_lanes,
    view,
    where,
)
from samplepool.workers.cpu.kernels.matrices.bfloat16 import SMALLEST, rounded
from samplepool.workers.cpu.kernels.matrices.byte_products import SIGNS_APART, WEIGHT_BIAS
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.integer_format import (
    GROUP,
    GROUP_LINES,
    GROUP_WORDS,
    LARGEST_CODE,
    LEVELS,
    SCALE_WORD,
    SIGNS_WORD,
    START_WORD,
    load_rotated,
)
from samplepool.workers.cpu.kernels.matrices.transposition import transpose_square

QUANTIZER_SCRATCH = 2 * PANEL * GROUP  # Floats.

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
# In 4 bits, each of these is tried as the place of a group's largest value among the levels.
_TRIALS = tuple(
    np.float32(end * share) for end in (LEVELS[0], LEVELS[-1]) for share in (0.9, 0.97, 1.04, 1.12)
)
_LEVELS = tuple(map(np.float32, LEVELS))


@routine
def quantize_row(source: Pointer, target: Pointer, count: int) -> None:
    """One token's inputs. A group that is not finite gets NaN as its scale."""
    for start in range(0, count, GROUP):
        group = load_rotated(source + start, count - start)
        peaks = splat(np.float32(SMALLEST))
        for values in group:
            peaks = maximum(_size(values), peaks)
        peak = max_lanes(peaks)
        factor = np.float32(LARGEST_CODE) / peak
        first_sums = splat(np.int32(0))
        for index, values in enumerate(group):
            codes = _nearest_integers(values, factor)
            words = target + index * LANES // 4
            if SIGNS_APART:
                signs = codes >> 31
                codes = (codes ^ signs) - signs
                first_sums += codes & signs
                _store_bytes(words + SIGNS_WORD, signs)
            else:
                first_sums -= codes * WEIGHT_BIAS
            _store_bytes(words, codes)
        target[SCALE_WORD] = peak / np.float32(LARGEST_CODE) + lane(_nan_or_zero(group[0]), 0)
        target[START_WORD] = lane(view(splat(np.int32(sum_lanes(first_sums))), np.float32), 0)
        target += GROUP_WORDS


@kernel
def quantize_panels(
    matrix: NDArray[np.float32], bits: int, panels: NDArray[np.int32], scratch: NDArray[np.float32]
) -> None:
    """`matrix` has whole panels' rows. `panels` is [panels, groups, scales and then codes, 16]."""
    by_output = data(scratch)
    by_input = by_output + PANEL * GROUP  # Each output has a lane here, and no two lanes mix.
    for panel in range(len(panels)):
        for group in range(panels.shape[1]):
            start = group * GROUP
            for output in range(PANEL):
                row = data(matrix[panel * PANEL + output]) + start
                for index, values in enumerate(load_rotated(row, matrix.shape[1] - start)):
                    store(by_output + (output * GROUP + index * LANES), values)
            for half in range(0, PANEL, LANES):
                for at in range(0, GROUP, LANES):
                    square = by_output + (half * GROUP + at)
                    transpose_square(square, np.int64(GROUP), by_input + (at * PANEL + half))
            _quantize_group(by_input, bits, data(panels[panel, group]))


@inline
def _quantize_group(weights: Pointer, bits: int, target: Pointer) -> None:
    """`weights` is [64, 32], and `target` is zeroed."""
    for half in range(2):
        own = weights + half * LANES
        largest = _largest(own)
        if bits == 8:
            # With this margin, rounding the scale cannot push a code past 127.
            scales = rounded(_size(largest) * ((1 + 2.0**-8) / LARGEST_CODE))
        else:
            scales = rounded(_best_scales(own, largest))
        factors = where(scales == 0, 0, 1 / scales)
        for line in range(GROUP_LINES):
            words = splat(np.int32(0))
            for byte in range(4):
                values = load(own + (4 * line + byte) * PANEL)
                if bits == 8:
                    words |= ((_nearest_integers(values, factors) + WEIGHT_BIAS) & 0xFF) << 8 * byte
                else:
                    words |= _nearest_level(values * factors)[1] << 8 * byte + 4 * half
            vector = target + (1 + (2 * line + half if bits == 8 else line)) * LANES
            store(vector, load(vector) | words)
        stored = view(rounded(scales * (1 / GROUP) + _nan_or_zero(load(own))), np.uint32)
        store(target, load(target) | view(stored if half else stored >> 16, np.int32))


@inline
def _largest(weights: Pointer) -> Vector:
    """Each output's weight that is furthest from 0."""
    largest = splat(np.float32(0))
    for index in range(GROUP):
        values = load(weights + index * PANEL)
        largest = where(_size(values) > _size(largest), values, largest)
    return largest


@inline
def _best_scales(weights: Pointer, largest: Vector) -> Vector:
    """Each trial assigns the levels, and then takes the scale that fits them by least squares."""
    best = most_explained = splat(np.float32(0))
    for place in _TRIALS:
        factors = place / largest
        products = squares = splat(np.float32(0))
        for index in range(GROUP):
            values = load(weights + index * PANEL)
            levels = _nearest_level(values * factors)[0]
            products = fma(levels, values, products)
            squares = fma(levels, levels, squares)
        scales = products / squares
        is_better = scales * products > most_explained
        best = where(is_better, scales, best)
        most_explained = where(is_better, scales * products, most_explained)
    return best


@inline
def _nearest_level(values: Vector) -> tuple[Vector, Vector]:
    """The level, and its index."""
    levels = splat(_LEVELS[0])
    indices = splat(np.int32(0))
    for index in range(1, len(_LEVELS)):
        is_above = values > (_LEVELS[index - 1] + _LEVELS[index]) * np.float32(0.5)
        levels = where(is_above, _LEVELS[index], levels)
        indices = where(is_above, index, indices)
    return levels, indices


@inline
def _nearest_integers(values: Vector, factor: Vector) -> Vector:
    return view(fma(values, factor, _ROUNDER), np.int32) - _ROUNDER_BITS


@inline
def _size(values: Vector) -> Vector:
    return view(view(values, np.int32) & 0x7FFFFFFF, np.float32)


@inline
def _nan_or_zero(rotated: Vector) -> Vector:
    """NaN unless the group was finite. The rotation takes every value to every other."""
    return rotated - rotated


@primitive
def _store_bytes(*kinds: Llvm) -> Typed:
    """(target, integers): each one's low byte."""

    def emit(_: Llvm, builder: Llvm, target: Llvm, integers: Llvm) -> None:
        byte = ir.IntType(8)
        low_bytes = builder.trunc(integers, ir.VectorType(byte, LANES))
        builder.store(low_bytes, vector_at(builder, target, byte), align=1)

    return types.void, emit
