"""The kernels that treat each value of a token by itself."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import LANES, Vector, splat
from samplepool.workers.cpu.kernels.activations import activate, tanh
from samplepool.workers.cpu.kernels.instructions import NO_ACTIVATION, Instruction
from samplepool.workers.cpu.kernels.rowwise import copy, row_of


@routine
def pointwise(op: Instruction, row: int) -> None:
    """out = activation(x) * times * weights * scalar + y"""
    for at in range(0, op.width, LANES):
        left = op.width - at
        values = load_first(row_of(op.x, op.x_stride, row) + at, left, 0)
        if op.activation != NO_ACTIVATION:
            values = activate(values, op.activation)
        if op.times:
            values *= _factors(row_of(op.times, op.times_stride, row), op.one_factor, at, left)
        if op.weights:
            values *= _factors(pointer(op.weights, np.float32), op.one_gain, at, left)
        values *= op.scalar
        if op.y:
            values += load_first(row_of(op.y, op.y_stride, row) + at, left, 0)
        store_first(row_of(op.out, op.out_stride, row) + at, left, values)


@inline
def _factors(factors: Pointer, is_one: bool, at: int, left: int) -> Vector:
    return splat(factors[0]) if is_one else load_first(factors + at, left, 0)


@routine
def softcap(op: Instruction, row: int) -> None:
    x = row_of(op.x, op.x_stride, row)
    out = row_of(op.out, op.out_stride, row)
    for at in range(0, op.width, LANES):
        left = op.width - at
        store_first(out + at, left, tanh(load_first(x + at, left, 0) / op.limit) * op.limit)


@routine
def join_heads(op: Instruction, row: int) -> None:
    for head in range(op.members):
        out = row_of(op.out, op.out_stride, row) + head * (op.depth + op.value_dim)
        copy(row_of(op.x, op.x_stride, row) + head * op.depth, out, op.depth)
        copy(row_of(op.y, op.y_stride, row) + head * op.value_dim, out + op.depth, op.value_dim)
