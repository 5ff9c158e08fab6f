"""How the `quantization` option's inputs and weights are scaled, and how they lie in memory.

Both are cut into groups of 64 inputs, and each group is rotated: multiplied by fixed signs and then
by a Hadamard matrix. That leaves a product as it was, but for a factor of 64, and spreads any
outlier over its group. Then each group of each token or output gets a scale of its own, so neither
the batch nor the split reaches it.

A row of inputs has, for each group: 16 words of bytes, its scale, and where its sums start. With
SIGNS_APART the bytes are sizes, and 16 words of masks for their signs follow.

A panel of 32 outputs has, for each group: a vector of scales, and 16 lines of four inputs each.
The scales are bfloat16, with outputs c and c + 16 in one word. In 8 bits a line is two vectors. In
4 bits it is one, whose low nibbles are those of the first 16 outputs, and a nibble picks a level.
As in formats.py, the vectors lie in planes: one for each vector of a pair of lines, and after them
a shorter one for the scales.
"""

import numpy as np
from llvmlite import ir

from samplepool.sampling.cpu.jit import inline
from samplepool.sampling.cpu.memory import Pointer, load_first
from samplepool.sampling.cpu.simd import (
    FLOATS,
    LANES,
    Llvm,
    Typed,
    Vector,
    emit_fma,
    lanes_of,
    mask_of,
    primitive,
    where,
)
from samplepool.workers.cpu.kernels.matrices.byte_products import SIGNS_APART

GROUP = 64
GROUP_LINES = GROUP // 4
LINE_PAIRS = GROUP_LINES // 2  # So many vectors of a group lie in each plane of codes.
SCALE_WORD = GROUP_LINES  # In a group of inputs.
START_WORD = GROUP_LINES + 1
SIGNS_WORD = GROUP_LINES + 2
GROUP_WORDS = SIGNS_WORD + (GROUP_LINES if SIGNS_APART else 0)
SCALE_BITS = 16  # For a group of weights.
LARGEST_CODE = 127
# Fitted by Lloyd's algorithm to groups of 64 normal values, which rotated weights resemble. A scale
# may be negative, so the longer tail lies on whichever side a group needs it.
LEVELS = (-127, -98, -77, -60, -46, -33, -21, -9, 2, 13, 24, 36, 49, 64, 82, 107)

_NEGATED = 0x9E3779B97F4A7C15  # A bit for each input. Else a mean would become one large value.
_FLOATS = ir.VectorType(ir.FloatType(), LANES)

Group = tuple[Vector, Vector, Vector, Vector]


@inline
def count_planes(bits: int) -> int:
    """Of codes."""
    return bits // 2


@inline
def load_rotated(source: Pointer, count: int) -> Group:
    """A group's values, of which those past `count` are 0, rotated."""
    return hadamard(
        signed(load_first(source, count, 0), 0),
        signed(load_first(source + LANES, count - LANES, 0), 1),
        signed(load_first(source + 2 * LANES, count - 2 * LANES, 0), 2),
        signed(load_first(source + 3 * LANES, count - 3 * LANES, 0), 3),
    )


@inline
def hadamard(a: Vector, b: Vector, c: Vector, d: Vector) -> Group:
    """Twice over, it multiplies by 64."""
    a, b = _within_lanes(a), _within_lanes(b)
    c, d = _within_lanes(c), _within_lanes(d)
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@inline
def signed(values: Vector, index: int) -> Vector:
    """One of a group's four vectors, times its signs."""
    negated = mask_of(np.uint64(_NEGATED) >> np.uint64(index * LANES))
    return where(negated, 0 - values, values)


@primitive
def _within_lanes(*kinds: Llvm) -> Typed:
    """The transform of 16 values: neighbours become their sum and difference, and so on up."""

    def emit(_: Llvm, builder: Llvm, values: Llvm) -> Llvm:
        for distance in (1, 2, 4, 8):
            partners = lanes_of(at ^ distance for at in range(LANES))
            signs = _FLOATS([-1.0 if at & distance else 1.0 for at in range(LANES)])
            others = builder.shuffle_vector(values, values, partners)
            values = emit_fma(builder, values, signs, others)
        return values

    return FLOATS, emit
