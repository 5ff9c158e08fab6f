"""The inner loop of the `quantization` option. integer_format.py describes its operands.

A group's products add up as integers, which have no order. The scaled groups then make one chain of
fused multiply-adds, in the order of the inputs, as in tile.py.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import (
    Pointer,
    emit_prefetch,
    load,
    pointer,
    store_first,
    vector_at,
)
from samplepool.sampling.cpu.simd import (
    LANES,
    Llvm,
    Typed,
    emit_fma,
    lane,
    lanes_of,
    primitive,
    splat,
    view,
)
from samplepool.workers.cpu.kernels.instructions import Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.matrices.byte_products import (
    SIGNS_APART,
    WEIGHT_BIAS,
    emit_byte_products,
    emit_look_up,
)
from samplepool.workers.cpu.kernels.matrices.emission import RowCursors, emit_choice
from samplepool.workers.cpu.kernels.matrices.features import AVX512_VNNI
from samplepool.workers.cpu.kernels.matrices.formats import (
    AHEAD,
    BFLOAT16,
    PANEL,
    VECTOR_BYTES,
    emit_widened,
)
from samplepool.workers.cpu.kernels.matrices.integer_format import (
    GROUP,
    GROUP_LINES,
    GROUP_WORDS,
    LEVELS,
    LINE_PAIRS,
    SIGNS_WORD,
    START_WORD,
    count_planes,
    hadamard,
    signed,
)

_HEIGHTS = (1, 2, 4, 6, 8, 12) if AVX512_VNNI else (1, 2, 4)
_ROWS = _HEIGHTS[-1]
# With 16 registers, a tile of more rows than this does one half of the panel and then the other.
_WHOLE_PANEL_ROWS = _ROWS if AVX512_VNNI else 2

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_WORDS = ir.VectorType(_INT32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_LEVEL_BYTES = [(level + WEIGHT_BIAS + 128) % 256 - 128 for level in LEVELS]


class _Weights:
    """Emits the code that walks along a panel, and prefetches `step` bytes for each vector."""

    def __init__(self, builder: Llvm, bits: int, arguments: Sequence[Llvm]) -> None:
        codes, scales, self._plane_bytes, ahead, self._step = arguments
        self._builder = builder
        self._bits = bits
        self._codes = cgutils.alloca_once_value(builder, codes)
        self._scales = cgutils.alloca_once_value(builder, scales)
        self._ahead = cgutils.alloca_once_value(builder, ahead)

    def next_scales(self) -> Llvm:
        address = self._advance(self._scales, _INT64(VECTOR_BYTES))
        self._prefetch(self._builder.add(address, _INT64(AHEAD)))
        return self._load(address)

    def next_lines(self, halves: Sequence[int]) -> Iterator[dict[int, Llvm]]:
        """Each of a pair of lines, as the vectors of those halves of the panel."""
        builder = self._builder
        codes = self._advance(self._codes, _INT64(VECTOR_BYTES))
        ahead = self._advance(self._ahead, self._step)

        def vector(plane: int) -> Llvm:
            offset = builder.mul(self._plane_bytes, _INT64(plane))
            self._prefetch(builder.add(ahead, offset))
            return self._load(builder.add(codes, offset))

        for line in range(2):
            if self._bits == 8:
                yield {half: vector(2 * line + half) for half in halves}
            else:
                both = vector(line)
                yield {half: self._levels(both, half) for half in halves}

    def _levels(self, both: Llvm, half: int) -> Llvm:
        shifted = self._builder.lshr(both, lanes_of([4 * half] * LANES))
        nibbles = self._builder.and_(shifted, lanes_of([0x0F0F0F0F] * LANES))
        return emit_look_up(self._builder, _LEVEL_BYTES, nibbles)

    def _advance(self, cursor: Llvm, step: Llvm) -> Llvm:
        """Returns where it was."""
        address = self._builder.load(cursor)
        self._builder.store(self._builder.add(address, step), cursor)
        return address

    def _load(self, address: Llvm) -> Llvm:
        vector = self._builder.inttoptr(address, _WORDS.as_pointer())
        return self._builder.load(vector, align=VECTOR_BYTES)

    def _prefetch(self, address: Llvm) -> None:
        emit_prefetch(self._builder, self._builder.inttoptr(address, cgutils.voidptr_t))


def _emit_tile(
    builder: Llvm, height: int, bits: int, halves: Sequence[int], arguments: Sequence[Llvm]
) -> None:
    x, stride, sums, groups, *panel = arguments
    rows = RowCursors(builder, x, stride, height)
    weights = _Weights(builder, bits, panel)
    cells = [(row, half) for row in range(height) for half in halves]
    totals = {cell: cgutils.alloca_once(builder, _WORDS) for cell in cells}

    def sum_at(row: int, half: int) -> Llvm:
        address = builder.gep(sums, [_INT64(row * PANEL + half * LANES)])
        return vector_at(builder, address, ir.FloatType())

    def words_at(row: int, column: int) -> Llvm:
        return builder.bitcast(rows.spread(row, column), _WORDS)

    for cell in cells:
        builder.store(_FLOATS(None), sum_at(*cell), align=1)
    with cgutils.for_range(builder, groups):
        scale_words = weights.next_scales()
        for row, half in cells:
            builder.store(words_at(row, START_WORD), totals[row, half])
        with cgutils.for_range(builder, _INT64(LINE_PAIRS)):
            for column, line in enumerate(weights.next_lines(halves)):
                for row, half in cells:
                    inputs = words_at(row, column)
                    signs = words_at(row, SIGNS_WORD + column) if SIGNS_APART else None
                    total = builder.load(totals[row, half])
                    total = emit_byte_products(builder, total, line[half], inputs, signs)
                    builder.store(total, totals[row, half])
            rows.advance(2)
        scales = emit_widened(builder, BFLOAT16, scale_words)
        for row, half in cells:
            scale = builder.fmul(scales[half], rows.spread(row, 0))  # It follows the codes.
            total = builder.sitofp(builder.load(totals[row, half]), _FLOATS)
            so_far = builder.load(sum_at(row, half), align=1)
            builder.store(emit_fma(builder, total, scale, so_far), sum_at(row, half), align=1)
        rows.advance(GROUP_WORDS - GROUP_LINES)


@primitive
def _tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, bits: Llvm, *arguments: Llvm) -> None:
        for height, own_bits in emit_choice(builder, rows, _HEIGHTS, bits, (4, 8)):
            for halves in [(0, 1)] if height <= _WHOLE_PANEL_ROWS else [(0,), (1,)]:
                _emit_tile(builder, height, own_bits, halves, arguments)

    return types.void, emit


@routine
def multiply_integers(op: Instruction, rows: int, x: Pointer, panel: int, sums: Pointer) -> None:
    """sums[rows, 32] = x @ one of the instruction's panels. Its last tile may have more rows."""
    groups = ceil_div(op.depth, GROUP)
    codes, scales = _group_at(op, panel * groups)
    vectors = groups * LINE_PAIRS  # In each plane.
    # Several tiles share the prefetching of the next panel, so that memory never rests.
    step = ceil_div(VECTOR_BYTES, ceil_div(rows, _ROWS))
    ahead = codes + (AHEAD if rows <= _ROWS else vectors * VECTOR_BYTES)
    for row in range(0, rows, _ROWS):
        operands = x + row * op.inputs_stride, op.inputs_stride, sums + row * PANEL, groups
        weights = codes, scales, op.plane_bytes, ahead, step
        _tiles(min(rows - row, _ROWS), op.weight_bits, *operands, *weights)
        ahead += step * vectors


@inline
def _group_at(op: Instruction, index: int) -> tuple[int, int]:
    """The addresses of a group's codes in the first plane, and of its scales."""
    scales = op.weights + count_planes(op.weight_bits) * op.plane_bytes
    return op.weights + index * LINE_PAIRS * VECTOR_BYTES, scales + index * VECTOR_BYTES


@inline
def dequantize_output(op: Instruction, index: int, out: Pointer, scratch: Pointer) -> None:
    """One output's weights in a matrix of 8 bits, with the rotation undone: an embedding."""
    panel, output = divmod(index, PANEL)
    half, column = divmod(output, LANES)
    groups = ceil_div(op.depth, GROUP)
    for group in range(groups):
        codes, scales = _group_at(op, panel * groups + group)
        scale_bits = pointer(scales, np.uint16)[2 * column + half]
        scale = lane(view(splat(np.int32(scale_bits << 16)), np.float32), 0)
        for line in range(GROUP_LINES):
            vector = codes + (line % 2 * 2 + half) * op.plane_bytes + line // 2 * VECTOR_BYTES
            for byte in range(4):
                code = pointer(vector, np.uint8)[4 * column + byte]
                scratch[4 * line + byte] = np.float32(np.int8(code - WEIGHT_BIAS))
        first = load(scratch), load(scratch + LANES)
        second = load(scratch + 2 * LANES), load(scratch + 3 * LANES)
        for part, values in enumerate(hadamard(*first, *second)):
            at = group * GROUP + part * LANES
            store_first(out + at, op.depth - at, signed(values * scale, part))
