"""The one inner loop behind every matrix product, attention's included.

Each output is one chain of fused multiply-adds in the order of the inputs. The tile's height
changes how many chains run side by side and never a chain itself: that is batch invariance.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from samplepool.sampling.cpu.jit import has_avx512, routine
from samplepool.sampling.cpu.memory import Pointer, emit_prefetch, vector_at
from samplepool.sampling.cpu.simd import (
    LANES,
    Llvm,
    Typed,
    broadcast,
    emit_fma,
    lanes_of,
    primitive,
)

PANEL = 2 * LANES  # A panel is [depth, 32] weights. packing.py has the layout.
FLOAT32, BFLOAT16, FLOAT16 = range(3)
LINE_BYTES = (PANEL * 4, PANEL * 2, PANEL * 2)  # by weight type

# The tallest tile's sums fill the vector registers. A tile rounds its rows up to one of these.
_HEIGHTS = (1, 4, 8, 12) if has_avx512() else (1, 2, 3)
TILE_ROWS = _HEIGHTS[-1]

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT64 = ir.IntType(64)


def _emit_line(builder: Llvm, address: Llvm, weight_type: int) -> list[Llvm]:
    """One line of a panel, widened to two vectors of float32. Widening is exact."""
    lane = (ir.FloatType(), ir.IntType(32), ir.HalfType())[weight_type]
    line = builder.inttoptr(address, ir.VectorType(lane, LANES).as_pointer())
    if weight_type == BFLOAT16:
        pairs = builder.load(line, align=1)
        low = builder.shl(pairs, lanes_of([16] * LANES))
        high = builder.and_(pairs, lanes_of([0xFFFF0000] * LANES))
        return [builder.bitcast(half, _FLOATS) for half in (low, high)]
    halves = [builder.load(builder.gep(line, [_INT64(half)]), align=1) for half in range(2)]
    return halves if weight_type == FLOAT32 else [builder.fpext(half, _FLOATS) for half in halves]


def _emit_tile(builder: Llvm, height: int, weight_type: int, arguments: Sequence[Llvm]) -> None:
    x, stride, panel, depth, sums, resume, ahead, ahead_step = arguments
    homes = [
        vector_at(builder, builder.gep(sums, [_INT64(index * LANES)]), ir.FloatType())
        for index in range(2 * height)
    ]
    running = [cgutils.alloca_once(builder, _FLOATS) for _ in homes]
    for total, home in zip(running, homes, strict=True):
        builder.store(builder.select(resume, builder.load(home, align=1), _FLOATS(None)), total)
    rows = [builder.gep(x, [builder.mul(stride, _INT64(row))]) for row in range(height)]

    with cgutils.for_range(builder, depth) as loop:
        upcoming = builder.add(ahead, builder.mul(loop.index, ahead_step))
        for offset in range(0, LINE_BYTES[weight_type], 64):
            address = builder.add(upcoming, _INT64(offset))
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
        line = builder.add(panel, builder.mul(loop.index, _INT64(LINE_BYTES[weight_type])))
        weights = _emit_line(builder, line, weight_type)
        for index, row in enumerate(rows):
            factor = broadcast(builder, builder.load(builder.gep(row, [loop.index])))
            for total, half in zip(running[2 * index :], weights, strict=False):
                builder.store(emit_fma(builder, factor, half, builder.load(total)), total)

    for total, home in zip(running, homes, strict=True):
        builder.store(builder.load(total), home, align=1)


@primitive
def _tiles(*kinds: Llvm) -> Typed:
    def emit(_: Llvm, builder: Llvm, rows: Llvm, stored_as: Llvm, *arguments: Llvm) -> None:
        done = builder.append_basic_block()
        for weight_type in (FLOAT32, BFLOAT16, FLOAT16):
            for height in _HEIGHTS:
                matches = builder.icmp_signed("==", stored_as, _INT64(weight_type))
                fits = builder.icmp_signed("<=", rows, _INT64(height))
                with builder.if_then(builder.and_(matches, fits)):
                    _emit_tile(builder, height, weight_type, arguments)
                    builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)

    return types.void, emit


@routine
def multiply(
    rows: int,
    weight_type: int | np.int64,
    x: Pointer,
    stride: int,
    panel: int,
    depth: int,
    sums: Pointer,
    resume: bool | np.bool_,
    ahead: int,
    ahead_step: int | np.int64,
) -> None:
    """sums[rows, 32] = x[rows, depth] @ panel[depth, 32], added to `sums` if `resume`.

    It may read and write up to TILE_ROWS rows. With each line it prefetches `ahead_step` more
    bytes from the address `ahead`, so that memory keeps moving while the arithmetic runs.
    Pass constants as NumPy scalars: Numba compiles another copy for each literal.
    """
    _tiles(rows, weight_type, x, stride, panel, depth, sums, resume, ahead, ahead_step)


@primitive
def panel_weight(line: Llvm, stored_as: Llvm, column: Llvm) -> Typed:
    """One weight of a panel's line."""

    def emit(_: Llvm, builder: Llvm, address: Llvm, kind: Llvm, index: Llvm) -> Llvm:
        weight = cgutils.alloca_once(builder, ir.FloatType())
        for weight_type in (FLOAT32, BFLOAT16, FLOAT16):
            with builder.if_then(builder.icmp_signed("==", kind, _INT64(weight_type))):
                halves = _emit_line(builder, address, weight_type)
                both = builder.shuffle_vector(*halves, lanes_of(range(PANEL)))
                builder.store(builder.extract_element(both, index), weight)
        return builder.load(weight)

    return types.float32, emit
