"""A linear layer with its bias, activation, gate and residual."""

import math

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.maths import LOG2_E, exp2
from samplepool.sampling.cpu.memory import Pointer, load, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import LANES, Vector, fma, where
from samplepool.workers.cpu.kernels.formats import PANEL
from samplepool.workers.cpu.kernels.instructions import (
    GELU_TANH,
    NO_ACTIVATION,
    Instruction,
    Variants,
)
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.lora import add_up, prefetch_up, run_end
from samplepool.workers.cpu.kernels.rowwise import row_of
from samplepool.workers.cpu.kernels.tile import (
    SLAB,
    STORED_ROWS,
    TILE_ROWS,
    multiply,
    multiply_stored,
)

_INPUT_BYTES = 512 << 10  # A task's rows of x stay in the second-level cache while panels pass.
_MOST_TILES = 256 // TILE_ROWS + 1
LINEAR_SCRATCH = (SLAB + (_MOST_TILES + 1) * TILE_ROWS) * PANEL  # Floats: a widened slab, and sums.
_TASKS_PER_THREAD = 2
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def _grid(op: Instruction, rows: int, threads: int) -> tuple[int, int, int]:
    """The rows of one task, the layer's panels, and the number of groups that they form.

    A task multiplies one block of rows by one group of panels.
    """
    tiles = ceil_div(rows, TILE_ROWS)
    fitting = min(max(_INPUT_BYTES // (4 * op.depth * TILE_ROWS), 4), _MOST_TILES)
    row_blocks = ceil_div(tiles, fitting)
    panels = ceil_div(op.width, LANES if op.gated else PANEL)
    groups = 1 if threads == 1 else min(panels, threads * _TASKS_PER_THREAD)
    return ceil_div(tiles, row_blocks) * TILE_ROWS, panels, groups


@inline
def linear_tasks(op: Instruction, rows: int, threads: int) -> int:
    block_rows, _, groups = _grid(op, rows, threads)
    return ceil_div(rows, block_rows) * groups


@routine
def linear(
    variants: Variants,
    adapters: Pointer,
    has_adapters: bool,
    rows: int,
    threads: int,
    task: int,
    scratch: Pointer,
) -> None:
    """Compute one task's outputs. `adapters` has each row's slot."""
    op = variants[0]
    block_rows, panels, groups = _grid(op, rows, threads)
    row = task // groups * block_rows
    stop_row = min(row + block_rows, rows)
    group = task % groups
    while row < stop_row:
        # Rows go together for as long as their adapters have not replaced the layer itself.
        own = variants[adapters[row]]
        end = row + 1 if has_adapters else stop_row
        while end < stop_row and _is_same_layer(variants[adapters[end]], own):
            end += 1
        for panel in range(group * panels // groups, (group + 1) * panels // groups):
            _panel(own, variants, adapters, has_adapters, row, end, panel, scratch)
        row = end


@inline
def _is_same_layer(first: Instruction, second: Instruction) -> bool:
    return bool(first.weights == second.weights and first.bias == second.bias)


@inline
def _panel(
    op: Instruction,
    variants: Variants,
    adapters: Pointer,
    has_adapters: bool,
    first_row: int,
    stop_row: int,
    panel: int,
    scratch: Pointer,
) -> None:
    sums = scratch + SLAB * PANEL
    row = first_row
    while has_adapters and row < stop_row:  # They arrive while the layer's own product runs.
        if variants[adapters[row]].lora_rank:
            prefetch_up(variants[adapters[row]], panel)
        row = run_end(adapters, row, stop_row)
    _multiply_panel(op, first_row, stop_row - first_row, panel, sums, scratch)
    row = first_row
    while has_adapters and row < stop_row:
        end = run_end(adapters, row, stop_row)
        if variants[adapters[row]].lora_rank:
            add_up(variants[adapters[row]], row, end - row, panel, sums + (row - first_row) * PANEL)
        row = end
    for row in range(first_row, stop_row):
        _finish(op, row, panel, sums + (row - first_row) * PANEL)


@inline
def _multiply_panel(
    op: Instruction, first_row: int, height: int, panel: int, sums: Pointer, widened: Pointer
) -> None:
    """The first tile of rows reads the weights in their stored format, and leaves them widened.

    The other tiles read that copy, so each weight is decoded once for the whole task.
    """
    x = row_of(op.x, op.x_stride, first_row)
    for start in range(0, op.depth, SLAB):
        stop = min(start + SLAB, op.depth)
        multiply_stored(op, min(height, STORED_ROWS), x + start, panel, start, stop, sums, widened)
        for row in range(STORED_ROWS, height, TILE_ROWS):
            inputs = x + (row * op.x_stride + start)
            tile = min(height - row, TILE_ROWS)
            own = sums + row * PANEL
            multiply(tile, inputs, op.x_stride, widened, stop - start, own, start > 0, widened)


@inline
def _finish(op: Instruction, row: int, panel: int, sums: Pointer) -> None:
    """Apply the bias, activation, gate and residual to a row's sums, and store them."""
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
    """Both activations are x times a sigmoid: of x for SiLU, and of a cubic in x for GELU."""
    slope = x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE) if activation == GELU_TANH else x
    power = slope * -LOG2_E
    return x / (exp2(where(power > 60, 60, where(power < -60, -60, power))) + 1)
