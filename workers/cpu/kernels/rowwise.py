"""The kernels that treat each token by itself: embedding, norm, RoPE and narrowing."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import (
    LANES,
    fma,
    lane,
    lane_numbers,
    splat,
    sum_lanes,
    view,
    where,
)
from samplepool.workers.cpu.kernels.instructions import INTEGERS, Instruction
from samplepool.workers.cpu.kernels.matrices.bfloat16 import round_row
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.integer_tile import dequantize_output
from samplepool.workers.cpu.kernels.matrices.quantization import quantize_row
from samplepool.workers.cpu.kernels.matrices.tile import SLAB, multiply_stored, takes_pairs


@inline
def row_of(address: int, stride: int, row: int) -> Pointer:
    return pointer(address, np.float32) + row * stride


@routine
def copy(source: Pointer, target: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(target + at, count - at, load_first(source + at, count - at, 0))


@routine
def embed(op: Instruction, row: int, token_id: int, position: int, widened: Pointer) -> None:
    """Copy the token's row of the table, if this shard has it, and add that of its position.

    The table is packed as a linear layer's matrix is, so a tied output layer needs no second copy.
    """
    if not op.first_id <= token_id < op.stop_id:
        return
    out = row_of(op.out, op.out_stride, row)
    if op.arithmetic == INTEGERS:
        dequantize_output(op, token_id - op.first_id, out, widened)
    else:
        _widen_output(op, token_id - op.first_id, out, widened)
    added = row_of(op.bias, op.width, position)
    for column in range(op.width if op.bias else 0):
        out[column] += added[column]


@inline
def _widen_output(op: Instruction, index: int, out: Pointer, widened: Pointer) -> None:
    """A product with no rows only decodes the panel, into `widened`."""
    panel, output = divmod(index, PANEL)
    for start in range(0, op.width, SLAB):
        stop = min(start + SLAB, op.width)
        multiply_stored(op, np.int64(0), widened, panel, start, stop, widened, widened)
        for column in range(stop - start):
            if takes_pairs(op):
                pair = view(splat(widened[column // 2 * PANEL + output]), np.uint32)
                half = pair << 16 if column % 2 else pair >> 16 << 16
                out[start + column] = lane(view(half, np.float32), 0)
            else:
                out[start + column] = widened[column * PANEL + output]


@routine
def narrow(op: Instruction, token: int) -> None:
    """Round or quantize a token's `op.top_k` rows of inputs."""
    for row in range(token * op.top_k, (token + 1) * op.top_k):
        x = row_of(op.x, op.x_stride, row)
        out = row_of(op.out, op.out_stride, row)
        if op.arithmetic == INTEGERS:
            quantize_row(x, out, op.depth)
        else:
            round_row(x, out, op.depth)


@routine
def norm(op: Instruction, row: int) -> None:
    """RMS norm of each group of `op.depth` columns, or layer norm if there is a bias."""
    size = op.depth
    zero = np.float32(0)
    gains = pointer(op.weights, np.float32)
    biases = pointer(op.bias, np.float32)
    for group in range(0, op.width, size):
        x = row_of(op.x, op.x_stride, row) + group
        out = row_of(op.out, op.out_stride, row) + group
        total = squares = splat(zero)
        if op.bias:
            for at in range(0, size, LANES):
                total += load_first(x + at, size - at, 0)
        mean = sum_lanes(total) / np.float32(size)
        for at in range(0, size, LANES):
            centred = where(lane_numbers() < size - at, load_first(x + at, size - at, 0) - mean, 0)
            squares = fma(centred, centred, squares)
        scale = np.float32(1) / np.sqrt(sum_lanes(squares) / np.float32(size) + op.scalar)
        for at in range(0, size, LANES):
            left = size - at
            values = (load_first(x + at, left, 0) - mean) * scale * load_first(gains + at, left, 0)
            if op.bias:
                values += load_first(biases + at, left, 0)
            store_first(out + at, left, values)


@routine
def rope(op: Instruction, row: int, position: int) -> None:
    """Rotate pairs of each head's first columns by the angles of this position."""
    half = op.rotated // 2
    table = row_of(op.weights, op.rotated, position)
    for head in range(0, op.width, op.depth):
        x = row_of(op.x, op.x_stride, row) + head
        out = row_of(op.out, op.out_stride, row) + head
        if op.interleaved:
            _rotate_neighbours(x, out, table, half)
        else:
            _rotate_halves(x, out, table, half)
        if op.rotated < op.depth:
            copy(x + op.rotated, out + op.rotated, op.depth - op.rotated)


@inline
def _rotate_halves(x: Pointer, out: Pointer, table: Pointer, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        cos = load_first(table + at, left, 0)
        sin = load_first(table + half + at, left, 0)
        first = load_first(x + at, left, 0)
        second = load_first(x + half + at, left, 0)
        store_first(out + at, left, first * cos - second * sin)
        store_first(out + half + at, left, second * cos + first * sin)


@inline
def _rotate_neighbours(x: Pointer, out: Pointer, table: Pointer, pairs: int) -> None:
    for pair in range(pairs):
        cos = table[pair]
        sin = table[pairs + pair]
        out[2 * pair] = x[2 * pair] * cos - x[2 * pair + 1] * sin
        out[2 * pair + 1] = x[2 * pair + 1] * cos + x[2 * pair] * sin
