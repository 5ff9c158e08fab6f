"""A linear layer with its bias, activation, gate and residual."""

import numpy as np

from samplepool.sampling.cpu.jit import has_avx512, inline, routine
from samplepool.sampling.cpu.memory import Pointer, load, load_first, pointer, store_first
from samplepool.sampling.cpu.simd import LANES, Vector
from samplepool.workers.cpu.kernels.activations import activate, clamped_swiglu
from samplepool.workers.cpu.kernels.instructions import (
    CLAMPED_SWIGLU,
    INTEGERS,
    NO_ACTIVATION,
    Instruction,
    Variants,
)
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.lora import add_up, prefetch_up, run_end
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.integer_tile import multiply_integers
from samplepool.workers.cpu.kernels.matrices.tile import (
    FLOATS_BY_FLOATS,
    PAIRS_BY_PAIRS,
    SLAB,
    STORED_ROWS,
    TILE_ROWS,
    multiply,
    multiply_stored,
    takes_pairs,
)
from samplepool.workers.cpu.kernels.rowwise import row_of

# A task's rows of x stay in a cache while panels pass. For AVX2's tiles, the third level will do.
_INPUT_BYTES = 512 << 10 if has_avx512() else 8 << 20
_MOST_TILES = 256 // TILE_ROWS + 1
LINEAR_SCRATCH = (SLAB + (_MOST_TILES + 1) * TILE_ROWS) * PANEL  # Floats: a widened slab, and sums.
_TASKS_PER_THREAD = 2


@inline
def block_rows(op: Instruction, rows: int) -> int:
    """How many of so many rows are multiplied at a time."""
    tiles = ceil_div(rows, TILE_ROWS)
    fitting = min(max(_INPUT_BYTES // (4 * op.inputs_stride * TILE_ROWS), 4), _MOST_TILES)
    return ceil_div(tiles, ceil_div(tiles, fitting)) * TILE_ROWS


@inline
def count_panels(op: Instruction) -> int:
    return ceil_div(op.width, LANES if op.gated else PANEL)


@inline
def _count_parts(op: Instruction, threads: int) -> int:
    """A task multiplies one block of rows by one part of the panels."""
    return 1 if threads == 1 else min(count_panels(op), threads * _TASKS_PER_THREAD)


@inline
def linear_tasks(op: Instruction, rows: int, threads: int) -> int:
    return ceil_div(rows, block_rows(op, rows)) * _count_parts(op, threads)


@inline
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
    height = block_rows(variants[0], rows)
    parts = _count_parts(variants[0], threads)
    block, part = divmod(task, parts)
    stop_row = min((block + 1) * height, rows)
    multiply_block(variants, adapters, has_adapters, block * height, stop_row, part, parts, scratch)


@routine
def multiply_block(
    variants: Variants,
    adapters: Pointer,
    has_adapters: bool,
    row: int,
    stop_row: int,
    part: int,
    parts: int,
    scratch: Pointer,
) -> None:
    """The outputs of one of `parts` equal parts of the panels, for up to `block_rows` rows."""
    panels = count_panels(variants[0])
    while row < stop_row:
        # Rows go together for as long as their adapters have not replaced the layer itself.
        own = variants[adapters[row]]
        end = row + 1 if has_adapters else stop_row
        while end < stop_row and _is_same_layer(variants[adapters[end]], own):
            end += 1
        for panel in range(part * panels // parts, (part + 1) * panels // parts):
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
    stride = op.inputs_stride
    x = row_of(op.inputs, stride, first_row)
    if op.arithmetic == INTEGERS:
        multiply_integers(op, height, x, panel, sums)
        return
    operands = np.int64(PAIRS_BY_PAIRS if takes_pairs(op) else FLOATS_BY_FLOATS)
    slab = 2 * SLAB if takes_pairs(op) else SLAB
    for start in range(0, op.depth, slab):
        stop = min(start + slab, op.depth)
        multiply_stored(op, height, x, panel, start, stop, sums, widened)
        for row in range(STORED_ROWS, height, TILE_ROWS):
            tile = min(height - row, TILE_ROWS), x + row * stride, stride
            own = sums + row * PANEL, np.int64(PANEL), start > 0
            multiply(operands, *tile, widened, stop - start, *own, widened)
        x += SLAB


@inline
def _finish(op: Instruction, row: int, panel: int, sums: Pointer) -> None:
    """Apply the bias, activation, gate and residual to a row's sums, and store them."""
    for half in range(1 if op.gated else 2):
        column = panel * LANES if op.gated else panel * PANEL + half * LANES
        values = _biased(op, panel, sums, half)
        if op.activation == CLAMPED_SWIGLU:
            values = clamped_swiglu(values, _biased(op, panel, sums, 1), op.scalar, op.limit)
        elif op.activation != NO_ACTIVATION:
            values = activate(values, op.activation)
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
