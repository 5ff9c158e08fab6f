"""A linear layer with its bias, activation, gate and residual."""

import math

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.maths import LOG2_E, exp2
from samplepool.sampling.cpu.memory import Pointer, load, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import LANES, Vector, fma, where
from samplepool.workers.cpu.instructions import GELU_TANH, NO_ACTIVATION, Instruction
from samplepool.workers.cpu.tile import LINE_BYTES, PANEL, TILE_ROWS, multiply

_INPUT_BYTES = 512 << 10  # A task's rows of x stay in the second-level cache while panels pass.
_TASKS_PER_THREAD = 2
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def _grid(op: Instruction, rows: int, threads: int) -> tuple[int, int, int]:
    """The rows of one task, the layer's panels, and the number of groups that they form."""
    tiles = -(-rows // TILE_ROWS)
    row_blocks = -(-tiles // max(_INPUT_BYTES // (4 * op.depth * TILE_ROWS), 4))
    panels = -(-op.width // (LANES if op.gated else PANEL))
    groups = 1 if threads == 1 else min(panels, threads * _TASKS_PER_THREAD)
    return -(-tiles // row_blocks) * TILE_ROWS, panels, groups


@inline
def linear_tasks(op: Instruction, rows: int, threads: int) -> int:
    block_rows, _, groups = _grid(op, rows, threads)
    return -(-rows // block_rows) * groups


@routine
def linear(op: Instruction, rows: int, threads: int, task: int, sums: Pointer) -> None:
    block_rows, panels, groups = _grid(op, rows, threads)
    first_row, group = task // groups * block_rows, task % groups
    stop_row = min(first_row + block_rows, rows)
    x, line_bytes = pointer(op.x, np.float32), LINE_BYTES[op.weight_type]
    # The tiles that pass over one panel share the prefetching of the next.
    ahead_step = -(-line_bytes // -(-(stop_row - first_row) // TILE_ROWS))
    for panel in range(group * panels // groups, (group + 1) * panels // groups):
        weights = op.weights + panel * op.depth * line_bytes
        ahead = weights + op.depth * line_bytes
        for row in range(first_row, stop_row, TILE_ROWS):
            height, inputs = min(TILE_ROWS, stop_row - row), x + row * op.x_stride
            multiply(
                height,
                op.weight_type,
                inputs,
                op.x_stride,
                weights,
                op.depth,
                sums,
                np.bool_(False),
                ahead,
                ahead_step,
            )
            ahead += op.depth * ahead_step
            for index in range(height):
                _finish(op, row + index, panel, sums + index * PANEL)


@inline
def _finish(op: Instruction, row: int, panel: int, sums: Pointer) -> None:
    for half in range(1 if op.gated else 2):
        column = panel * LANES if op.gated else panel * PANEL + half * LANES
        values = _biased(op, panel, sums, half)
        if op.activation != NO_ACTIVATION:
            values = _activate(values, op.activation)
        if op.gated:
            values *= _biased(op, panel, sums, 1)
        if op.y:
            residual = pointer(op.y, np.float32) + (row * op.y_stride + column)
            values += load_first(residual, op.width - column, 0)
        out = pointer(op.out, np.float32) + (row * op.out_stride + column)
        store_first(out, op.width - column, values)


@inline
def _biased(op: Instruction, panel: int, sums: Pointer, half: int) -> Vector:
    values = load(sums + half * LANES)
    if op.bias:
        values += load(pointer(op.bias, np.float32) + (panel * PANEL + half * LANES))
    return values


@inline
def _activate(x: Vector, activation: int) -> Vector:
    """Both activations are x times a sigmoid."""
    slope = x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE) if activation == GELU_TANH else x
    power = slope * -LOG2_E
    return x / (exp2(where(power > 60, 60, where(power < -60, -60, power))) + 1)
