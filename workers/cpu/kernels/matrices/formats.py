"""How weights lie in memory. At a small batch, a step takes as long as reading them does.

A matrix is cut into panels of 32 outputs. A panel has a line of 32 weights for each input, four
lines make a quad, and a quad is a few vectors of 64 bytes. Consecutive vectors go in turn to
several arrays, called planes, because a core reads several streams faster than one.

Most bfloat16 weights of a panel have one of 16 exponents. COMPACT stores those in 12 bits, with no
loss, as distances from the panel's base. Three lines keep their sign and low 11 bits in place, and
the fourth is spread over the gaps between. A quad with any other exponent is rare: its first word
is ESCAPE, and its second says where its plain copy is.

A matrix with quantized weights is SEGMENTED: its address is that of a table of `Segment`s, since
layers that run as one need not have one format. dequantization.py describes the quantized formats.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from samplepool.sampling.cpu.memory import emit_prefetch
from samplepool.sampling.cpu.simd import LANES, Llvm, Typed, call, lanes_of, primitive
from samplepool.workers.cpu.kernels.matrices.features import IS_AMD

PANEL = 2 * LANES  # Outputs.
QUAD = 4  # Lines.
VECTOR_BYTES = 64
FORMATS = FLOAT32, BFLOAT16, FLOAT16, COMPACT = range(4)
QUANTIZED_FORMATS = FP8, FP4, INT8, INT4 = range(4, 8)
SEGMENTED = 8
VECTORS = (8, 4, 4, 3, 2, 1, 2, 1)  # In a quad, by format.
# By format. A Xeon reads a dozen streams a third faster than one. Zen 4 reads three half as fast
# again as a dozen, if they are prefetched further ahead and only into the second-level cache.
PLANES = (8, 4, 4, 3, 4, 4, 4, 4) if IS_AMD else (8, 8, 8, 12, 8, 8, 8, 8)
ESCAPE = 0xFFFFFFFF

# A word holds the weights of outputs c and c + 16, so these masks have two like halves.
BOTH = 0x10001
SIGN = 0x8000 * BOTH
LOW = 0x07FF * BOTH
# For each vector: the fourth line's bits that it has, and how far they are rotated to the left.
GAPS = ((0x8007 * BOTH, 28), (0x0078 * BOTH, 8), (0x0780 * BOTH, 4))

AHEAD = (32 if IS_AMD else 8) * VECTOR_BYTES  # How far to prefetch in each plane.
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_WORDS = ir.VectorType(_INT32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class PanelAddress(NamedTuple):
    """The LLVM values that say where a panel is."""

    planes: Llvm
    plane_bytes: Llvm
    rare: Llvm
    base: Llvm  # The least exponent, in its place in both halves of a word.


class Segment(NamedTuple):
    """Consecutive panels that have one format. They are packed as a matrix of their own."""

    first_panel: int
    stop_panel: int
    # The fields of a `packing.Packed`.
    weights: int
    weight_type: int
    plane_bytes: int
    bases: int
    rare: int
    # The rest is for the quantized formats.
    group: int = 0  # The lines that share scales.
    groups: int = 0
    scale_type: int = 0  # One of `dequantization.SCALE_TYPES`.
    scales: int = 0  # The address of [panels, groups, 32].
    zero_points: int = 0  # The same, of signed bytes. 0 if they would all be 0.
    middle_code: int = 0  # What has been added to integer codes.


@primitive
def segment_at(*kinds: Llvm) -> Typed:
    """(address, index): one `Segment` of a table."""
    count = len(Segment._fields)

    def emit(_: Llvm, builder: Llvm, table: Llvm, index: Llvm) -> Llvm:
        first = builder.add(table, builder.mul(index, _INT64(8 * count)))
        fields = [_load(builder, first, _INT64, 8 * at) for at in range(count)]
        return cgutils.pack_array(builder, fields)

    return types.NamedUniTuple(types.int64, count, Segment), emit


def emit_quad(
    builder: Llvm, weight_type: int, source: PanelAddress, quad: Llvm, later: Llvm
) -> list[Llvm]:
    """The quad's lines as stored, or for COMPACT as bfloat16. `emit_widened` takes each.

    In a quantized format they are its vectors, each of which has several lines. It prefetches
    what is AHEAD of the quad `later`.
    """
    for address in _vectors_of(builder, weight_type, source, later):
        _prefetch(builder, address, AHEAD)
    addresses = _vectors_of(builder, weight_type, source, quad)
    if weight_type == COMPACT:
        return _emit_expanded(builder, source, addresses)
    if weight_type == FLOAT32:
        return [addresses[at : at + 2] for at in range(0, len(addresses), 2)]
    return [_load(builder, address, _WORDS) for address in addresses]


def emit_widened(builder: Llvm, weight_type: int, line: Llvm) -> list[Llvm]:
    """A line as two vectors of float32. Widening is exact."""
    if weight_type == FLOAT32:
        return [_load(builder, address, _FLOATS) for address in line]
    if weight_type == FLOAT16:
        whole = builder.bitcast(line, ir.VectorType(ir.HalfType(), PANEL))
        halves = (lanes_of(range(start, start + LANES)) for start in (0, LANES))
        return [
            builder.fpext(builder.shuffle_vector(whole, whole, half), _FLOATS) for half in halves
        ]
    low = builder.shl(line, _words(16))
    high = builder.and_(line, _words(0xFFFF0000))
    return [builder.bitcast(half, _FLOATS) for half in (low, high)]


def _vectors_of(builder: Llvm, weight_type: int, source: PanelAddress, quad: Llvm) -> list[Llvm]:
    """Their addresses."""
    vectors = VECTORS[weight_type]
    in_round = _INT64(PLANES[weight_type] // vectors)
    plane = builder.mul(builder.urem(quad, in_round), _INT64(vectors))
    offset = builder.mul(builder.udiv(quad, in_round), _INT64(VECTOR_BYTES))
    first = builder.add(builder.add(source.planes, offset), builder.mul(plane, source.plane_bytes))
    return [
        builder.add(first, builder.mul(source.plane_bytes, _INT64(at))) for at in range(vectors)
    ]


def _emit_expanded(builder: Llvm, source: PanelAddress, addresses: list[Llvm]) -> list[Llvm]:
    """A COMPACT quad's four lines as bfloat16: decoded, or for a rare quad from its plain copy."""
    lines = [cgutils.alloca_once(builder, _WORDS) for _ in range(QUAD)]
    is_rare = builder.icmp_unsigned("==", _load(builder, addresses[0], _INT32), _INT32(ESCAPE))
    with builder.if_else(is_rare, likely=False) as (rare, usual):
        with rare:
            index = builder.zext(_load(builder, addresses[0], _INT32, 4), _INT64)
            copy = builder.add(source.rare, builder.mul(index, _INT64(QUAD * VECTOR_BYTES)))
            for at, line in enumerate(lines):
                builder.store(_load(builder, copy, _WORDS, at * VECTOR_BYTES), line)
                _prefetch(builder, copy, (QUAD + at) * VECTOR_BYTES)
        with usual:
            stored = [_load(builder, address, _WORDS) for address in addresses]
            fourth = _words(0)
            for words, (mask, left) in zip(stored, GAPS, strict=True):
                moved = call(builder, f"llvm.fshr.v{LANES}i32", _WORDS, words, words, _words(left))
                fourth = builder.or_(fourth, builder.and_(moved, _words(mask)))
            relative = [*(builder.and_(words, _words(SIGN | LOW)) for words in stored), fourth]
            for line, words in zip(lines, relative, strict=True):
                builder.store(builder.add(words, source.base), line)
    return [builder.load(line) for line in lines]


def _words(value: int) -> Llvm:
    return lanes_of([value] * LANES)


def _load(builder: Llvm, address: Llvm, kind: Llvm, offset: int = 0) -> Llvm:
    at = builder.inttoptr(builder.add(address, _INT64(offset)), kind.as_pointer())
    return builder.load(at, align=1)


def _prefetch(builder: Llvm, address: Llvm, offset: int) -> None:
    at = builder.inttoptr(builder.add(address, _INT64(offset)), cgutils.voidptr_t)
    emit_prefetch(builder, at, nearest=not IS_AMD)
