"""The inner loop behind every product of floats, attention's included.

Each output is one chain of fused multiply-adds in the order of the inputs. The tile's height
changes how many chains run side by side and never a chain itself: that is batch invariance.
"""

import sys
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from samplepool.sampling.cpu.jit import has_avx512, inline, routine
from samplepool.sampling.cpu.memory import Pointer, emit_prefetch, pointer, vector_at
from samplepool.sampling.cpu.simd import LANES, Llvm, Typed, broadcast, primitive, splat
from samplepool.workers.cpu.kernels.instructions import ROUNDED, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.matrices.bfloat16 import emit_unpaired
from samplepool.workers.cpu.kernels.matrices.dequantization import (
    emit_dequantized,
    load_scales,
    load_zero_points,
)
from samplepool.workers.cpu.kernels.matrices.emission import emit_choice, emit_hidden
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16
from samplepool.workers.cpu.kernels.matrices.formats import (
    BFLOAT16,
    COMPACT,
    FORMATS,
    FP8,
    PANEL,
    QUAD,
    QUANTIZED_FORMATS,
    SEGMENTED,
    PanelAddress,
    Segment,
    emit_quad,
    emit_widened,
    segment_at,
)
from samplepool.workers.cpu.kernels.matrices.sums import HALVES, STORED_HALVES, Sums

LINE_BYTES = 4 * PANEL  # in float32
# The tallest tile's sums fill the vector registers. A tile rounds its rows up to one of these.
_HEIGHTS = (1, 2, 4, 6, 8, 12) if has_avx512() else (1, 2, 4, 6)
TILE_ROWS = _HEIGHTS[-1]
# With 16 registers, a tile of more rows than this does one half of the panel and then the other.
_WHOLE_PANEL_ROWS = TILE_ROWS if has_avx512() else 2
STORED_ROWS = 8 if has_avx512() else 4  # Reading stored weights takes some of the registers.
_ANY_MORE = sys.maxsize  # Given more rows, a tile does STORED_ROWS of them.
_STORED_HEIGHTS = 0, *(height for height in _HEIGHTS if height <= STORED_ROWS), _ANY_MORE
# Lines that are widened at a time. CPUs without AVX-512 have the smaller first-level caches.
SLAB = 256 if has_avx512() else 128

# What a tile multiplies. A panel of pairs (see bfloat16.py) has one line of words for two inputs.
FLOATS_BY_FLOATS, FLOATS_BY_PAIRS, PAIRS_BY_PAIRS = range(3)
_OPERANDS = range(3 if AVX512_BF16 else 2)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT64 = ir.IntType(64)


def _vector(builder: Llvm, first: Llvm, index: int) -> Llvm:
    return vector_at(builder, builder.gep(first, [_INT64(index * LANES)]), ir.FloatType())


def _load_vectors(builder: Llvm, first: Llvm, indices: Iterable[int]) -> list[Llvm]:
    return [builder.load(_vector(builder, first, index), align=1) for index in indices]


def _quad_at(builder: Llvm, panel: Llvm, quad: Llvm, lines: int) -> Llvm:
    return builder.gep(panel, [builder.mul(quad, _INT64(lines * PANEL))])


def _emit_tile(builder: Llvm, height: int, operands: int, arguments: Sequence[Llvm]) -> None:
    *rest, panel, quads, ahead = arguments
    lines = QUAD if operands == FLOATS_BY_FLOATS else QUAD // 2
    for halves in [(0, 1)] if height <= _WHOLE_PANEL_ROWS else [(0,), (1,)]:
        columns = [HALVES[half] for half in halves]
        sums = Sums(builder, height, rest, columns, takes_pairs=operands == PAIRS_BY_PAIRS)
        with cgutils.for_range(builder, quads) as loop:
            quad = _quad_at(builder, panel, loop.index, lines)
            later = _quad_at(builder, ahead, loop.index, lines)
            for index in range(lines):
                vectors = [2 * index + half for half in halves]
                for vector in vectors:
                    emit_prefetch(builder, _vector(builder, later, vector))
                line = _load_vectors(builder, quad, vectors)
                if operands != FLOATS_BY_PAIRS:
                    sums.add(line, index)
                    continue
                sums.add([emit_unpaired(builder, pairs)[0] for pairs in line], 2 * index)
                if height == TILE_ROWS:  # It has no registers to spare for keeping the pairs.
                    line = _load_vectors(builder, emit_hidden(builder, quad), vectors)
                sums.add([emit_unpaired(builder, pairs)[1] for pairs in line], 2 * index + 1)
            sums.advance()
        sums.finish()


@primitive
def _tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, operands: Llvm, *arguments: Llvm) -> None:
        for height, kind in emit_choice(builder, rows, _HEIGHTS, operands, _OPERANDS):
            _emit_tile(builder, height, kind, arguments)

    return types.void, emit


def _paced(builder: Llvm, quad: Llvm, quads: Llvm, number: int, passes: int) -> Llvm:
    """From which quad pass `number` prefetches, so that memory keeps moving during all passes.

    One pass over 32 quads keeps to its own. Of two, the first goes from 16 to 32, and the second
    from 32 to 48.
    """
    lead = builder.mul(quads, _INT64(number + passes - 1))
    return builder.udiv(builder.add(lead, quad), _INT64(passes))


def _emit_stored_tile(
    builder: Llvm,
    height: int,
    weight_type: int,
    arguments: Sequence[Llvm],
    widen: Callable[[int, list[Llvm]], Iterable[list[Llvm]]],
    takes_pairs: bool = False,
) -> None:
    """`widen` takes the format and a stored quad, and gives each line as two vectors."""
    x, stride, sums_at, resume, planes, plane_bytes, rare, base, first_quad, quads, widened = (
        arguments
    )
    source = PanelAddress(
        planes=planes, plane_bytes=plane_bytes, rare=rare, base=broadcast(builder, base)
    )
    operands = x, stride, sums_at, _INT64(PANEL), resume
    keeps_lines = height in (0, _ANY_MORE)  # Only then does the caller read them.
    height = min(height, STORED_ROWS)
    passes = [HALVES] if height <= _WHOLE_PANEL_ROWS else [[half] for half in STORED_HALVES]
    for number, columns in enumerate(passes):
        sums = Sums(builder, height, operands, columns, takes_pairs=takes_pairs)
        with cgutils.for_range(builder, quads) as loop:
            later = builder.add(first_quad, _paced(builder, loop.index, quads, number, len(passes)))
            own = builder.add(first_quad, loop.index)
            quad = emit_quad(builder, weight_type, source, own, later)
            target = _quad_at(builder, widened, loop.index, QUAD // 2 if takes_pairs else QUAD)
            for index, whole in enumerate(widen(weight_type, quad)):
                line = [part.pick(builder, whole) for part in columns]
                sums.add(line, index)
                if keeps_lines:
                    for part, values in zip(columns, line, strict=True):
                        part.store(builder, builder.gep(target, [_INT64(index * PANEL)]), values)
            sums.advance()
        sums.finish()


@primitive
def _stored_tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, stored_as: Llvm, *arguments: Llvm) -> None:
        def widen(weight_type: int, quad: list[Llvm]) -> Iterable[list[Llvm]]:
            return (emit_widened(builder, weight_type, line) for line in quad)

        for height, kind in emit_choice(builder, rows, _STORED_HEIGHTS, stored_as, FORMATS):
            _emit_stored_tile(builder, height, kind, arguments, widen)

    return types.void, emit


@primitive
def _paired_tiles(*kinds: Llvm) -> Typed:
    """As `_stored_tiles`, for a CPU that multiplies pairs. The widened lines stay pairs."""

    def emit(_: Llvm, builder: Llvm, rows: Llvm, stored_as: Llvm, *arguments: Llvm) -> None:
        def as_lines(_: int, quad: list[Llvm]) -> Iterable[list[Llvm]]:
            vectors = [builder.bitcast(pairs, _FLOATS) for pairs in quad]
            return vectors[:2], vectors[2:]

        formats = (BFLOAT16, COMPACT) if AVX512_BF16 else ()
        for height, kind in emit_choice(builder, rows, _STORED_HEIGHTS, stored_as, formats):
            _emit_stored_tile(builder, height, kind, arguments, as_lines, takes_pairs=True)

    return types.void, emit


@primitive
def _quantized_tiles(*kinds: Llvm) -> Typed:
    """As `_stored_tiles`, with a pair of vectors of scales and one of offsets after the format."""

    def emit(
        _: Llvm,
        builder: Llvm,
        rows: Llvm,
        stored_as: Llvm,
        scales: Llvm,
        offsets: Llvm,
        *rest: Llvm,
    ) -> None:
        pairs = [cgutils.unpack_tuple(builder, pair) for pair in (scales, offsets)]

        def widen(weight_type: int, quad: list[Llvm]) -> Iterable[list[Llvm]]:
            return emit_dequantized(builder, weight_type, quad, *pairs)

        choices = emit_choice(builder, rows, _STORED_HEIGHTS, stored_as, QUANTIZED_FORMATS)
        for height, kind in choices:
            _emit_stored_tile(builder, height, kind, rest, widen)

    return types.void, emit


@routine
def multiply(
    operands: np.int64,
    rows: int,
    x: Pointer,
    stride: int,
    panel: Pointer,
    depth: int,
    sums: Pointer,
    sums_stride: int | np.int64,
    resume: bool | np.bool_,
    ahead: Pointer,
) -> None:
    """sums[rows, 32] = x[rows, depth] @ panel[depth, 32], added to `sums` if `resume`.

    It may read and write up to TILE_ROWS rows, and rounds the depth up to whole quads. If `ahead`
    is another panel, it prefetches that, so that memory keeps moving while the arithmetic runs.
    Pass constants as NumPy scalars: Numba compiles another copy for each literal.
    """
    outputs = sums, np.int64(sums_stride), resume
    _tiles(rows, operands, x, stride, *outputs, panel, ceil_div(depth, QUAD), ahead)


@inline
def takes_pairs(op: Instruction) -> bool:
    """Whether a linear layer's inputs and weights are both pairs."""
    return AVX512_BF16 and bool(op.arithmetic == ROUNDED)


@routine
def multiply_stored(
    op: Instruction,
    rows: int | np.int64,
    x: Pointer,
    panel: int,
    start: int,
    stop: int,
    sums: Pointer,
    widened: Pointer,
) -> None:
    """`multiply`, with lines `start` to `stop` of one of the instruction's packed panels.

    It multiplies up to STORED_ROWS of the rows. If there are more or none, it also leaves those
    lines in `widened`, as float32 or as pairs.
    """
    weight_type = op.weight_type
    planes = op.weights, op.plane_bytes, op.rare
    bases = op.bases
    if weight_type == SEGMENTED:
        segment = _segment_of(op.weights, panel)
        panel -= segment.first_panel
        if segment.weight_type >= FP8:
            _multiply_quantized(op, segment, rows, x, panel, start, stop, sums, widened)
            return
        weight_type = segment.weight_type
        planes = segment.weights, segment.plane_bytes, segment.rare
        bases = segment.bases
    base = pointer(bases, np.int32)[panel]
    first_quad = panel * ceil_div(op.depth, QUAD) + start // QUAD
    quads = ceil_div(stop - start, QUAD)
    arguments = x, op.inputs_stride, sums, start > 0, *planes, base, first_quad, quads, widened
    if takes_pairs(op):
        _paired_tiles(rows, weight_type, *arguments)
    else:
        _stored_tiles(rows, weight_type, *arguments)


@inline
def _segment_of(table: int, panel: int) -> Segment:
    index = 0
    while segment_at(table, index).stop_panel <= panel:
        index += 1
    segment: Segment = segment_at(table, index)
    return segment


@inline
def _multiply_quantized(
    op: Instruction,
    segment: Segment,
    rows: int | np.int64,
    x: Pointer,
    panel: int,
    start: int,
    stop: int,
    sums: Pointer,
    widened: Pointer,
) -> None:
    """It runs a tile for each group of lines, whose scales then stay in registers."""
    source = segment.weights, segment.plane_bytes, segment.rare, np.int32(0)
    middle = splat(np.float32(segment.middle_code))
    group = start // segment.group
    line = start
    while line < stop:
        end = min((group + 1) * segment.group, stop)
        at = (panel * segment.groups + group) * PANEL
        scales = (
            load_scales(segment.scales, segment.scale_type, at),
            load_scales(segment.scales, segment.scale_type, at + LANES),
        )
        offsets = middle, middle
        if segment.zero_points:
            points = pointer(segment.zero_points, np.int8) + at
            offsets = middle + load_zero_points(points), middle + load_zero_points(points + LANES)
        operands = x + (line - start), op.inputs_stride, sums, line > 0
        quads = panel * ceil_div(op.depth, QUAD) + line // QUAD, ceil_div(end - line, QUAD)
        target = widened + (line - start) * PANEL
        _quantized_tiles(
            rows, segment.weight_type, scales, offsets, *operands, *source, *quads, target
        )
        group += 1
        line = end
