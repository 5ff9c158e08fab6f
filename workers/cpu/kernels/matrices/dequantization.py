"""Widen quantized weights to the float32 values that `Quantized.dequantize` gives, bit for bit.

Codes lie as 16-bit weights do in formats.py, and each 16 bits hold one output's codes for two or
four consecutive inputs. Floats lie as FLOAT16 does, and integers as BFLOAT16. So a quad is two
vectors, or one.

A float code's bits, moved to their places in a float16, are its value over a power of two, even if
it is subnormal. The stored scale has been multiplied by that power, so the product is the same.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from samplepool.sampling.cpu.memory import emit_prefetch, vector_at
from samplepool.sampling.cpu.simd import FLOATS, LANES, Llvm, Typed, lanes_of, primitive
from samplepool.workers.cpu.kernels.matrices.formats import (
    FLOAT16,
    FP4,
    FP8,
    INT4,
    INT8,
    PANEL,
    VECTOR_BYTES,
    emit_widened,
)

# How a scale is stored: all of a float32, its upper half, as a float16, or only its exponent.
SCALE_TYPES = FLOAT32_SCALES, BFLOAT16_SCALES, FLOAT16_SCALES, EXPONENT_SCALES = range(4)
SCALE_FACTORS = {FP8: 2.0**8, FP4: 2.0**14, INT8: 1.0, INT4: 1.0}
MANTISSA_BITS = 23  # Of a float32.

_FLOAT_CODES = {FP8: (8, 4), FP4: (4, 2)}  # A code's bits, and those of its exponent.
_FLOAT16_EXPONENT_BITS = 5
_AHEAD = 4 * PANEL  # How many scales ahead to prefetch.
_INT8 = ir.IntType(8)
_INT16 = ir.IntType(16)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_SHORTS = ir.VectorType(_INT16, PANEL)
_BYTES = ir.VectorType(_INT8, VECTOR_BYTES)


def emit_dequantized(
    builder: Llvm,
    weight_type: int,
    quad: Sequence[Llvm],
    scales: Sequence[Llvm],
    offsets: Sequence[Llvm],
) -> Iterator[list[Llvm]]:
    """Each line of a quad as two vectors of float32. `offsets` are the codes that stand for 0."""
    for vector in quad:
        if weight_type in _FLOAT_CODES:
            lines = _emit_floats(builder, vector, *_FLOAT_CODES[weight_type])
        else:
            lines = _emit_integers(builder, vector, weight_type == INT4, offsets)
        for line in lines:
            yield [builder.fmul(*pair) for pair in zip(line, scales, strict=True)]


def _emit_floats(
    builder: Llvm, vector: Llvm, bits: int, exponent_bits: int
) -> Iterator[list[Llvm]]:
    shorts = builder.bitcast(vector, _SHORTS)
    gap = _FLOAT16_EXPONENT_BITS - exponent_bits
    kept = 0x8000 | (2 ** (bits - 1) - 1) << (16 - bits - gap)
    for left in range(16 - bits, -1, -bits):
        at_top = builder.shl(shorts, _SHORTS([left] * PANEL))
        spread = builder.ashr(at_top, _SHORTS([gap] * PANEL))  # The sign stays where it is.
        yield emit_widened(builder, FLOAT16, builder.and_(spread, _SHORTS([kept] * PANEL)))


def _emit_integers(
    builder: Llvm, vector: Llvm, has_nibbles: bool, offsets: Sequence[Llvm]
) -> Iterator[list[Llvm]]:
    sources = [vector]
    if has_nibbles:  # Masking all the bytes at once leaves one instruction for each vector.
        high = builder.lshr(vector, lanes_of([4] * LANES))
        masked = (builder.and_(words, lanes_of([0x0F0F0F0F] * LANES)) for words in (vector, high))
        sources = list(masked)
    for byte in range(2):
        for words in sources:
            yield [
                builder.fsub(_emit_byte(builder, words, 2 * half + byte), offset)
                for half, offset in enumerate(offsets)
            ]


def _emit_byte(builder: Llvm, words: Llvm, index: int) -> Llvm:
    """One byte of each word, as a float."""
    chosen = lanes_of(VECTOR_BYTES if at % 4 else at + index for at in range(VECTOR_BYTES))
    alone = builder.shuffle_vector(builder.bitcast(words, _BYTES), _BYTES(None), chosen)
    return builder.sitofp(builder.bitcast(alone, _WORDS), _FLOATS)


@primitive
def load_scales(*kinds: Llvm) -> Typed:
    """(address, scale type, index): the 16 scales from that index on."""

    def emit(_: Llvm, builder: Llvm, address: Llvm, scale_type: Llvm, index: Llvm) -> Llvm:
        def load(lane: Llvm) -> Llvm:
            first = builder.gep(builder.inttoptr(address, lane.as_pointer()), [index])
            emit_prefetch(builder, builder.gep(first, [index.type(_AHEAD)]), nearest=True)
            return builder.load(vector_at(builder, first, lane), align=1)

        def moved_up(lane: Llvm, bits: int) -> Llvm:
            words = builder.shl(builder.zext(load(lane), _WORDS), lanes_of([bits] * LANES))
            return builder.bitcast(words, _FLOATS)

        def from_float16() -> Llvm:
            halves = builder.bitcast(load(_INT16), ir.VectorType(ir.HalfType(), LANES))
            return builder.fpext(halves, _FLOATS)

        loaders: dict[int, Callable[[], Llvm]] = {
            FLOAT32_SCALES: lambda: load(ir.FloatType()),
            BFLOAT16_SCALES: lambda: moved_up(_INT16, 16),
            FLOAT16_SCALES: from_float16,
            EXPONENT_SCALES: lambda: moved_up(_INT8, MANTISSA_BITS),
        }
        scales = cgutils.alloca_once(builder, _FLOATS)
        for one, loader in loaders.items():
            with builder.if_then(builder.icmp_unsigned("==", scale_type, scale_type.type(one))):
                builder.store(loader(), scales)
        return builder.load(scales)

    return FLOATS, emit


@primitive
def load_zero_points(base: Llvm) -> Typed:
    """16 signed bytes as floats."""

    def emit(_: Llvm, builder: Llvm, source: Llvm) -> Llvm:
        emit_prefetch(builder, builder.gep(source, [ir.IntType(64)(_AHEAD)]), nearest=True)
        return builder.sitofp(builder.load(vector_at(builder, source, _INT8), align=1), _FLOATS)

    return FLOATS, emit
