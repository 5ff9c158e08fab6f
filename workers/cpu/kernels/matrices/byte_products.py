"""Sums of products of bytes, on each instruction set. They are exact, and so the same on all.

A word has four consecutive inputs' bytes, each from -127 to 127. The instructions want one side
unsigned, and the sums start from what makes up for that.

With VNNI, a weight's byte has WEIGHT_BIAS added. AVX2 adds two products in 16 bits, which that
would overflow. So there an input is its size and a mask for its sign, and the mask inverts the
weight's bits. That gives -weight - 1, and unlike a negation it leaves the multipliers' ports free.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from samplepool.sampling.cpu.simd import LANES, Llvm, call, lanes_of
from samplepool.workers.cpu.kernels.matrices.features import AVX2, AVX512, AVX512_VNNI, VNNI
from samplepool.workers.cpu.kernels.matrices.formats import VECTOR_BYTES

WEIGHT_BIAS = 128 if VNNI else 0
SIGNS_APART = AVX2 and not VNNI

_INT8 = ir.IntType(8)
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_WORDS = ir.VectorType(_INT32, LANES)
_BYTES = ir.VectorType(_INT8, VECTOR_BYTES)
_HALF_WORDS = ir.VectorType(_INT32, LANES // 2)
_HALF_SHORTS = ir.VectorType(_INT16, LANES)
_HALF_BYTES = ir.VectorType(_INT8, VECTOR_BYTES // 2)


def emit_byte_products(builder: Llvm, sums: Llvm, weights: Llvm, inputs: Llvm, signs: Llvm) -> Llvm:
    """Add to each word of `sums` the four products of the same word's bytes.

    `signs` counts only with SIGNS_APART.
    """
    if AVX512_VNNI:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, sums, weights, inputs)
    if VNNI:
        return _by_halves(builder, _emit_vnni_half, sums, weights, inputs)
    if SIGNS_APART:
        return _by_halves(builder, _emit_avx2_half, sums, builder.xor(weights, signs), inputs)
    for byte in range(4):
        factors = (emit_signed_byte(builder, words, byte) for words in (weights, inputs))
        sums = builder.add(sums, builder.mul(*factors))
    return sums


def emit_signed_byte(builder: Llvm, words: Llvm, byte: int) -> Llvm:
    at_top = builder.shl(words, lanes_of([24 - 8 * byte] * LANES))
    return builder.ashr(at_top, lanes_of([24] * LANES))


def emit_look_up(builder: Llvm, table: Sequence[int], nibbles: Llvm) -> Llvm:
    """Replace each byte, which is below 16, by the table's entry for it."""
    if AVX512:
        indices = builder.bitcast(nibbles, _BYTES)
        found = call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, _BYTES([*table] * 4), indices)
        return builder.bitcast(found, _WORDS)
    if AVX2:

        def emit_half(builder: Llvm, half: Llvm) -> Llvm:
            operands = _HALF_BYTES([*table] * 2), builder.bitcast(half, _HALF_BYTES)
            found = call(builder, "llvm.x86.avx2.pshuf.b", _HALF_BYTES, *operands)
            return builder.bitcast(found, _HALF_WORDS)

        return _by_halves(builder, emit_half, nibbles)
    indices = builder.bitcast(nibbles, _BYTES)
    found = _BYTES(None)
    for index, entry in enumerate(table):
        matches = builder.icmp_unsigned("==", indices, _BYTES([index] * VECTOR_BYTES))
        found = builder.select(matches, _BYTES([entry] * VECTOR_BYTES), found)
    return builder.bitcast(found, _WORDS)


def _emit_vnni_half(builder: Llvm, *operands: Llvm) -> Llvm:
    return call(builder, "llvm.x86.avx512.vpdpbusd.256", _HALF_WORDS, *operands)


def _emit_avx2_half(builder: Llvm, sums: Llvm, weights: Llvm, sizes: Llvm) -> Llvm:
    factors = (builder.bitcast(words, _HALF_BYTES) for words in (sizes, weights))
    twos = call(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALF_SHORTS, *factors)
    fours = call(builder, "llvm.x86.avx2.pmadd.wd", _HALF_WORDS, twos, _HALF_SHORTS([1] * LANES))
    return builder.add(sums, fours)


def _by_halves(builder: Llvm, emit: Callable[..., Llvm], *vectors: Llvm) -> Llvm:
    results = []
    for start in (0, LANES // 2):
        lanes = lanes_of(range(start, start + LANES // 2))
        results.append(emit(builder, *(builder.shuffle_vector(v, v, lanes) for v in vectors)))
    return builder.shuffle_vector(*results, lanes_of(range(LANES)))
