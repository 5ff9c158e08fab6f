"""An adapter's low-rank part of a linear layer: up @ (down @ x).

Each output is one chain of fused multiply-adds, as in tile.py. Four rows' chains run side by side.
`down` lies in memory as [rank / 16, inputs, 16], and `up` as [outputs / 16, rank, 16]. Of fused
layers, each 16 outputs use only their own layer's ranks, from bands[0] to bands[1].
"""

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer, load, pointer, prefetch, store
from samplepool.sampling.cpu.simd import LANES, Vector, fma, splat
from samplepool.workers.cpu.kernels.instructions import Instruction, Variants
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.rowwise import row_of

DOWN_ROWS = 8  # In one task of LORA_DOWN.
LORA_ROWS = 4
_AHEAD = 32 * LANES


@inline
def run_end(adapters: Pointer, row: int, stop: int) -> int:
    """The first row after `row`, and up to `stop`, that has another adapter."""
    end = row + 1
    while end < stop and adapters[end] == adapters[row]:
        end += 1
    return end


@routine
def project_down(variants: Variants, adapters: Pointer, row: int, stop_row: int) -> None:
    """low = down @ x, each row with its own adapter's `down`."""
    while row < stop_row:
        end = run_end(adapters, row, stop_row)
        _project_run(variants[adapters[row]], row, end)
        row = end


@inline
def _project_run(op: Instruction, first_row: int, stop_row: int) -> None:
    for rank in range(0, op.lora_rank, LANES):
        down = pointer(op.lora_down, np.float32) + rank * op.depth
        for row in range(first_row, stop_row, LORA_ROWS):
            sums = _chains(row_of(op.x, op.x_stride, row), op.x_stride, down, op.depth)
            for offset in range(min(LORA_ROWS, stop_row - row)):
                store(row_of(op.low, op.low_stride, row + offset) + rank, sums[offset])


@routine
def add_up(op: Instruction, first_row: int, rows: int, panel: int, sums: Pointer) -> None:
    """Add up @ low to a panel's sums, for rows that all have the instruction's adapter."""
    for half in range(2):
        up, first, count = _band(op, 2 * panel + half)
        for row in range(0, rows if count else 0, LORA_ROWS):
            low = row_of(op.low, op.low_stride, first_row + row) + first
            added = _chains(low, op.low_stride, up, count)
            for offset in range(min(LORA_ROWS, rows - row)):
                own = sums + ((row + offset) * PANEL + half * LANES)
                store(own, load(own) + added[offset])


@inline
def prefetch_up(op: Instruction, panel: int) -> None:
    for half in range(2):
        up, _, count = _band(op, 2 * panel + half)
        for rank in range(count):
            prefetch(up + rank * LANES)


@inline
def _band(op: Instruction, group: int) -> tuple[Pointer, int, int]:
    """For 16 outputs: the part of `up` that is not zero, its first rank, and how many it has."""
    band = pointer(op.lora_bands, np.int64) + 2 * group
    up = pointer(op.lora_up, np.float32) + (group * op.lora_rank + band[0]) * LANES
    return up, band[0], band[1] - band[0]


@inline
def _chains(x: Pointer, stride: int, lines: Pointer, depth: int) -> tuple[Vector, ...]:
    """x[4, depth] @ lines[depth, 16]. Buffers have spare rows, so it may read past the last."""
    first = second = third = fourth = splat(np.float32(0))
    for index in range(depth):
        prefetch(lines + (index * LANES + _AHEAD))
        line = load(lines + index * LANES)
        first = fma(x[index], line, first)
        second = fma(x[index + stride], line, second)
        third = fma(x[index + 2 * stride], line, third)
        fourth = fma(x[index + 3 * stride], line, fourth)
    return first, second, third, fourth
