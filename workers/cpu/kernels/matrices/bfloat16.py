"""Products of values that have been rounded to bfloat16, with float32 sums.

Such a product is exact in float32. So x86's vdpbf16ps, which adds the product of two words' upper
halves and then that of their lower halves, is two links of tile.py's chain. We call a word with an
even input in its upper half and the next in its lower half a pair. Where the instruction is
missing, the rounded inputs stay floats and take the usual chain, which gives the same bits.

The instruction treats denormals as zero, and FMAs do not. So rounding turns all that is below
2 ** -50 to zero. Every product and sum is then a multiple of 2 ** -114, and none is denormal.
"""

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from samplepool.sampling.cpu.jit import inline, kernel
from samplepool.sampling.cpu.memory import Pointer, data, load_first, store, store_first
from samplepool.sampling.cpu.simd import (
    FLOATS,
    LANES,
    Llvm,
    Typed,
    Vector,
    call,
    lanes_of,
    primitive,
    view,
    where,
)
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16

SMALLEST = 2.0**-50
ROUNDED_PER_WORD = 2 if AVX512_BF16 else 1  # In what `store_rounded` writes.
_UPPER_HALF = 0xFFFF0000
_MAGNITUDE = 0x7FFFFFFF
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


@inline
def rounded(x: Vector) -> Vector:
    """To the nearest bfloat16, and in a tie to the even one."""
    bits = view(x, np.uint32)
    nearest = view((bits + 0x7FFF + ((bits >> 16) & 1)) & _UPPER_HALF, np.float32)
    is_small = view(bits & _MAGNITUDE, np.float32) < SMALLEST
    return where(is_small, 0, where(x == x, nearest, np.nan))


@primitive
def paired(*kinds: Llvm) -> Typed:
    """Two vectors of rounded values as one of pairs."""

    def emit(_: Llvm, builder: Llvm, first: Llvm, second: Llvm) -> Llvm:
        upper_halves = lanes_of(2 * (at ^ 1) + 1 for at in range(2 * LANES))
        halves = (builder.bitcast(vector, _HALVES) for vector in (first, second))
        return builder.bitcast(builder.shuffle_vector(*halves, upper_halves), first.type)

    return FLOATS, emit


@inline
def store_rounded(target: Pointer, at: int, first: Vector, second: Vector) -> None:
    """Write rounded inputs `at` to `at + 32` of a row, in the form that this CPU multiplies."""
    if AVX512_BF16:
        store(target + at // 2, paired(first, second))
    else:
        store(target + at, first)
        store(target + (at + LANES), second)


@inline
def round_row(source: Pointer, target: Pointer, count: int) -> None:
    """Zeros follow the values, up to a multiple of 32."""
    for at in range(0, count, 2 * LANES):
        first = load_first(source + at, count - at, 0)
        second = load_first(source + (at + LANES), count - at - LANES, 0)
        store_rounded(target, at, rounded(first), rounded(second))


@kernel
def round_in_place(values: NDArray[np.float32]) -> None:
    for at in range(0, len(values), LANES):
        left = len(values) - at
        store_first(data(values) + at, left, rounded(load_first(data(values) + at, left, 0)))


def emit_unpaired(builder: Llvm, pairs: Llvm) -> tuple[Llvm, Llvm]:
    """The first and the second value of each pair."""
    words = builder.bitcast(pairs, _WORDS)
    first = builder.and_(words, lanes_of([_UPPER_HALF] * LANES))
    second = builder.shl(words, lanes_of([16] * LANES))
    return builder.bitcast(first, pairs.type), builder.bitcast(second, pairs.type)


def emit_pair_products(builder: Llvm, first: Llvm, second: Llvm, sums: Llvm) -> Llvm:
    # llvmlite has no type for bfloat16, but LLVM still takes this older form, with words.
    factors = (builder.bitcast(pairs, _WORDS) for pairs in (first, second))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *factors)
