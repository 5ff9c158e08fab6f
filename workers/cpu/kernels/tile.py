"""The one inner loop behind every matrix product, attention's included.

Each output is one chain of fused multiply-adds in the order of the inputs. The tile's height
changes how many chains run side by side and never a chain itself: that is batch invariance.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from samplepool.sampling.cpu.jit import has_avx512, inline, routine
from samplepool.sampling.cpu.memory import Pointer, emit_prefetch, pointer, vector_at
from samplepool.sampling.cpu.simd import LANES, Llvm, Typed, broadcast, emit_fma, primitive, splat
from samplepool.workers.cpu.kernels.dequantization import (
    emit_dequantized,
    load_scales,
    load_zero_points,
)
from samplepool.workers.cpu.kernels.formats import (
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
from samplepool.workers.cpu.kernels.instructions import Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div

LINE_BYTES = 4 * PANEL  # in float32
# The tallest tile's sums fill the vector registers. A tile rounds its rows up to one of these.
_HEIGHTS = (1, 4, 8, 12) if has_avx512() else (1, 2, 4, 6)
TILE_ROWS = _HEIGHTS[-1]
# With 16 registers, a tile of more rows than this does one half of the panel and then the other.
_WHOLE_PANEL_ROWS = TILE_ROWS if has_avx512() else 2
STORED_ROWS = 8 if has_avx512() else 2  # Reading stored weights takes some of the registers.
_STORED_HEIGHTS = 0, *(height for height in _HEIGHTS if height <= STORED_ROWS)
SLAB = 256  # Lines that are widened at a time, which about fills the first-level cache.

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT64 = ir.IntType(64)


class _Sums:
    """Emits the code for a tile's running sums, which stay in registers until `finish`."""

    def __init__(
        self, builder: Llvm, height: int, arguments: Sequence[Llvm], halves: Sequence[int] = (0, 1)
    ) -> None:
        x, self._stride, sums, resume = arguments
        self._builder = builder
        self._height = height
        # A cursor serves three rows, which x86 can address from it with no arithmetic.
        firsts = (builder.mul(self._stride, _INT64(row)) for row in range(0, height, 3))
        self._cursors = [cgutils.alloca_once_value(builder, builder.gep(x, [at])) for at in firsts]
        indices = (2 * row + half for row in range(height) for half in halves)
        self._addresses = [_vector(builder, sums, _INT64(0), index) for index in indices]
        self._running = [cgutils.alloca_once(builder, _FLOATS) for _ in self._addresses]
        for total, address in zip(self._running, self._addresses, strict=True):
            initial = builder.select(resume, builder.load(address, align=1), _FLOATS(None))
            builder.store(initial, total)

    def add(self, line: Sequence[Llvm], column: int) -> None:
        """Add one line of weights, times each row's input at `column` of the current quad."""
        builder = self._builder
        for row in range(self._height):
            offset = builder.add(builder.mul(self._stride, _INT64(row % 3)), _INT64(column))
            address = builder.gep(builder.load(self._cursors[row // 3]), [offset])
            factor = broadcast(builder, builder.load(address))
            for total, half in zip(self._running[len(line) * row :], line, strict=False):
                builder.store(emit_fma(builder, factor, half, builder.load(total)), total)

    def advance(self) -> None:
        """Move on to the next quad of inputs.

        The empty assembly hides the cursors from LLVM, which would derive them all from one.
        """
        builder = self._builder
        for cursor in self._cursors:
            moved = builder.gep(builder.load(cursor), [_INT64(QUAD)])
            same = ir.FunctionType(moved.type, [moved.type])
            builder.store(builder.asm(same, "", "=r,0", [moved], side_effect=False), cursor)

    def finish(self) -> None:
        for total, address in zip(self._running, self._addresses, strict=True):
            self._builder.store(self._builder.load(total), address, align=1)


def _vector(builder: Llvm, panel: Llvm, quad: Llvm, index: int) -> Llvm:
    offset = builder.add(builder.mul(quad, _INT64(QUAD * PANEL)), _INT64(index * LANES))
    return vector_at(builder, builder.gep(panel, [offset]), ir.FloatType())


def _emit_choice(
    builder: Llvm, rows: Llvm, heights: Sequence[int], kind: Llvm, kinds: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yields each (height, kind) with the builder inside the branch that is taken for it."""
    done = builder.append_basic_block()
    for one, height in product(kinds, heights):
        matches = builder.icmp_unsigned("==", kind, kind.type(one))
        fits = builder.icmp_signed("<=", rows, _INT64(height))
        with builder.if_then(builder.and_(matches, fits)):
            yield height, one
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


def _emit_float_tile(
    builder: Llvm, height: int, prefetches: bool, arguments: Sequence[Llvm]
) -> None:
    *operands, panel, quads, ahead = arguments
    for halves in [(0, 1)] if height <= _WHOLE_PANEL_ROWS else [(0,), (1,)]:
        sums = _Sums(builder, height, operands, halves)
        with cgutils.for_range(builder, quads) as loop:
            for index in range(QUAD):
                vectors = [2 * index + half for half in halves]
                for vector in vectors if prefetches else ():
                    emit_prefetch(builder, _vector(builder, ahead, loop.index, vector))
                line = (_vector(builder, panel, loop.index, vector) for vector in vectors)
                sums.add([builder.load(half, align=1) for half in line], index)
            sums.advance()
        sums.finish()


@primitive
def _float_tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, *arguments: Llvm) -> None:
        differ = builder.icmp_unsigned("!=", arguments[-3], arguments[-1])  # panel and ahead
        for height, prefetches in _emit_choice(builder, rows, _HEIGHTS, differ, (0, 1)):
            _emit_float_tile(builder, height, bool(prefetches), arguments)

    return types.void, emit


def _emit_stored_tile(
    builder: Llvm,
    height: int,
    weight_type: int,
    arguments: Sequence[Llvm],
    widen: Callable[[int, list[Llvm]], Iterable[list[Llvm]]],
) -> None:
    """`widen` takes the format and a stored quad, and gives each line as two vectors of float32."""
    *operands, planes, plane_bytes, rare, base, first_quad, quads, widened = arguments
    source = PanelAddress(
        planes=planes, plane_bytes=plane_bytes, rare=rare, base=broadcast(builder, base)
    )
    sums = _Sums(builder, height, operands)
    with cgutils.for_range(builder, quads) as loop:
        quad = emit_quad(builder, weight_type, source, builder.add(first_quad, loop.index))
        for index, halves in enumerate(widen(weight_type, quad)):
            sums.add(halves, index)
            if height in (0, STORED_ROWS):  # Only then does the caller read the widened lines.
                for half, values in enumerate(halves):
                    target = _vector(builder, widened, loop.index, 2 * index + half)
                    builder.store(values, target, align=1)
        sums.advance()
    sums.finish()


@primitive
def _stored_tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, stored_as: Llvm, *arguments: Llvm) -> None:
        def widen(weight_type: int, quad: list[Llvm]) -> Iterable[list[Llvm]]:
            return (emit_widened(builder, weight_type, line) for line in quad)

        for height, kind in _emit_choice(builder, rows, _STORED_HEIGHTS, stored_as, FORMATS):
            _emit_stored_tile(builder, height, kind, arguments, widen)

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

        choices = _emit_choice(builder, rows, _STORED_HEIGHTS, stored_as, QUANTIZED_FORMATS)
        for height, kind in choices:
            _emit_stored_tile(builder, height, kind, rest, widen)

    return types.void, emit


@routine
def multiply(
    rows: int,
    x: Pointer,
    stride: int,
    panel: Pointer,
    depth: int,
    sums: Pointer,
    resume: bool | np.bool_,
    ahead: Pointer,
) -> None:
    """sums[rows, 32] = x[rows, depth] @ panel[depth, 32], added to `sums` if `resume`.

    It may read and write up to TILE_ROWS rows, and rounds the depth up to whole quads. If `ahead`
    is another panel, it prefetches that, so that memory keeps moving while the arithmetic runs.
    Pass constants as NumPy scalars: Numba compiles another copy for each literal.
    """
    _float_tiles(rows, x, stride, sums, resume, panel, ceil_div(depth, QUAD), ahead)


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

    It takes up to STORED_ROWS rows. With that many or none, it also leaves those lines in
    `widened`, as float32.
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
    operands = x, op.x_stride, sums, start > 0
    _stored_tiles(rows, weight_type, *operands, *planes, base, first_quad, quads, widened)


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
        operands = x + (line - start), op.x_stride, sums, line > 0
        quads = panel * ceil_div(op.depth, QUAD) + line // QUAD, ceil_div(end - line, QUAD)
        target = widened + (line - start) * PANEL
        _quantized_tiles(
            rows, segment.weight_type, scales, offsets, *operands, *source, *quads, target
        )
        group += 1
        line = end
