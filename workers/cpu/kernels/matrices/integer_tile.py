"""The inner loop of the `quantization` option. integer_format.py describes its operands.

A group's products add up as integers, which have no order. The scaled groups then make one chain of
fused multiply-adds, in the order of the inputs, as in tile.py.
"""

from collections.abc import Sequence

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
    WEIGHT_BIAS,
    emit_byte_products,
    emit_look_up,
)
from samplepool.workers.cpu.kernels.matrices.emission import RowCursors, emit_choice
from samplepool.workers.cpu.kernels.matrices.features import AVX512_VNNI
from samplepool.workers.cpu.kernels.matrices.formats import (
    BFLOAT16,
    PANEL,
    VECTOR_BYTES,
    emit_widened,
)
from samplepool.workers.cpu.kernels.matrices.integer_format import (
    GROUP,
    GROUP_LINES,
    LEVELS,
    START_WORD,
    group_vectors,
    hadamard,
    signed,
)

_HEIGHTS = (1, 2, 4, 6, 8, 12) if AVX512_VNNI else (1, 2, 4)
_ROWS = _HEIGHTS[-1]
# With 16 registers, a tile of more rows than this does one half of the panel and then the other.
_WHOLE_PANEL_ROWS = _ROWS if AVX512_VNNI else 1
# How far a tile that is alone on its panel prefetches. One of a few rows waits for memory anyway,
# and is slower if it runs ahead of the CPU's own prefetcher.
_FEW_ROWS = 4
_NEAR = 16 * VECTOR_BYTES
_FAR = 96 * VECTOR_BYTES
_UNROLLED = 2  # Lines.

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_WORDS = ir.VectorType(_INT32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_LEVEL_BYTES = [(level + WEIGHT_BIAS + 128) % 256 - 128 for level in LEVELS]


class _Weights:
    """Emits the code that walks along a panel, and prefetches `step` bytes for each vector."""

    def __init__(self, builder: Llvm, bits: int, panel: Llvm, ahead: Llvm, step: Llvm) -> None:
        self._builder = builder
        self._bits = bits
        self._cursor = cgutils.alloca_once_value(builder, panel)
        self._ahead = cgutils.alloca_once_value(builder, ahead)
        self._step = step

    def next_vector(self) -> Llvm:
        builder = self._builder
        address = builder.load(self._cursor)
        ahead = builder.load(self._ahead)
        emit_prefetch(builder, builder.inttoptr(ahead, cgutils.voidptr_t))
        builder.store(builder.add(ahead, self._step), self._ahead)
        builder.store(builder.add(address, _INT64(VECTOR_BYTES)), self._cursor)
        return builder.load(builder.inttoptr(address, _WORDS.as_pointer()), align=VECTOR_BYTES)

    def next_line(self) -> list[Llvm]:
        if self._bits == 8:
            return [self.next_vector(), self.next_vector()]
        builder = self._builder
        both = self.next_vector()
        halves = both, builder.lshr(both, lanes_of([4] * LANES))
        nibbles = (builder.and_(half, lanes_of([0x0F0F0F0F] * LANES)) for half in halves)
        return [emit_look_up(builder, _LEVEL_BYTES, half) for half in nibbles]


def _emit_tile(
    builder: Llvm, height: int, bits: int, halves: Sequence[int], arguments: Sequence[Llvm]
) -> None:
    x, stride, sums, groups, *panel = arguments
    rows = RowCursors(builder, x, stride, height)
    weights = _Weights(builder, bits, *panel)
    cells = [(row, half) for row in range(height) for half in halves]
    totals = {cell: cgutils.alloca_once(builder, _WORDS) for cell in cells}

    def sum_at(row: int, half: int) -> Llvm:
        address = builder.gep(sums, [_INT64(row * PANEL + half * LANES)])
        return vector_at(builder, address, ir.FloatType())

    for cell in cells:
        builder.store(_FLOATS(None), sum_at(*cell), align=1)
    with cgutils.for_range(builder, groups):
        scale_words = weights.next_vector()
        for row, half in cells:
            start = rows.spread(row, START_WORD) if WEIGHT_BIAS else _FLOATS(None)
            builder.store(builder.bitcast(start, _WORDS), totals[row, half])
        with cgutils.for_range(builder, _INT64(GROUP_LINES // _UNROLLED)):
            for column in range(_UNROLLED):
                line = weights.next_line()
                for row, half in cells:
                    inputs = builder.bitcast(rows.spread(row, column), _WORDS)
                    total = builder.load(totals[row, half])
                    total = emit_byte_products(builder, total, line[half], inputs)
                    builder.store(total, totals[row, half])
            rows.advance(_UNROLLED)
        scales = emit_widened(builder, BFLOAT16, scale_words)
        for row, half in cells:
            scale = builder.fmul(scales[half], rows.spread(row, 0))  # It follows the codes.
            total = builder.sitofp(builder.load(totals[row, half]), _FLOATS)
            so_far = builder.load(sum_at(row, half), align=1)
            builder.store(emit_fma(builder, total, scale, so_far), sum_at(row, half), align=1)
        rows.advance(2)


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
    vectors = groups * group_vectors(op.weight_bits)
    weights = op.weights + panel * vectors * VECTOR_BYTES
    # Several tiles share the prefetching of the next panel, so that memory never rests.
    step = ceil_div(VECTOR_BYTES, ceil_div(rows, _ROWS))
    ahead = weights + vectors * VECTOR_BYTES
    if rows <= _ROWS:
        ahead = weights + (_NEAR if rows <= _FEW_ROWS else _FAR)
    for row in range(0, rows, _ROWS):
        operands = x + row * op.inputs_stride, op.inputs_stride, sums + row * PANEL, groups
        _tiles(min(rows - row, _ROWS), op.weight_bits, *operands, weights, ahead, step)
        ahead += step * vectors


@inline
def dequantize_output(op: Instruction, index: int, out: Pointer, scratch: Pointer) -> None:
    """One output's weights in a matrix of 8 bits, with the rotation undone: an embedding."""
    panel, output = divmod(index, PANEL)
    groups = ceil_div(op.depth, GROUP)
    for group in range(groups):
        address = op.weights + (panel * groups + group) * group_vectors(8) * VECTOR_BYTES
        scale_bits = pointer(address, np.uint16)[2 * (output % LANES) + output // LANES]
        scale = lane(view(splat(np.int32(scale_bits << 16)), np.float32), 0)
        codes = pointer(address + VECTOR_BYTES + 4 * output, np.uint8)
        for at in range(GROUP):
            scratch[at] = np.float32(np.int8(codes[at // 4 * 4 * PANEL + at % 4] - WEIGHT_BIAS))
        first = load(scratch), load(scratch + LANES)
        second = load(scratch + 2 * LANES), load(scratch + 3 * LANES)
        for part, values in enumerate(hadamard(*first, *second)):
            at = group * GROUP + part * LANES
            store_first(out + at, op.depth - at, signed(values * scale, part))
