"""How keys and values lie in the cache. They are panels, so both products run on tile.py.

  keys    [block, kv head, head_dim, 32 tokens]
  values  [block, kv head, chunk, 32 tokens, 32 dimensions]

In bfloat16 a line has pairs (see matrices/bfloat16.py): of keys' dimensions, and of values' tokens.
"""

import numpy as np
from llvmlite import ir
from numba import types

from samplepool._integers import round_up
from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.memory import Pointer, data, load_first, pointer, store
from samplepool.sampling.cpu.simd import (
    ALL_LANES,
    LANES,
    Llvm,
    Typed,
    Vector,
    lane,
    primitive,
    set_lanes,
    view,
    where,
)
from samplepool.workers.cpu.kernels.instructions import CpuInputs, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.matrices.bfloat16 import paired, rounded
from samplepool.workers.cpu.kernels.matrices.formats import PANEL, QUAD
from samplepool.workers.cpu.kernels.rowwise import row_of

BLOCK_SIZE = PANEL


def head_bytes(head_dim: int, value_dim: int | None = None, itemsize: int = 4) -> tuple[int, int]:
    """What one head's keys take in one block, and what its values take."""
    dimensions = round_up(head_dim, QUAD), round_up(value_dim or head_dim, PANEL)
    return dimensions[0] * BLOCK_SIZE * itemsize, dimensions[1] * BLOCK_SIZE * itemsize


@inline
def block_table(op: Instruction, work: CpuInputs, token: int) -> Pointer:
    """That of the token's row."""
    tables = work.window_tables if op.in_window_pool else work.block_tables
    return data(tables[work.slots[token]])


@inline
def key_panel(op: Instruction, block: int, kv_head: int) -> Pointer:
    """Its head_dim is padded with zeros to whole quads, as a query's is."""
    words = ceil_div(op.depth, QUAD) * QUAD * BLOCK_SIZE >> op.paired_cache
    return row_of(op.keys, words, block * op.kv_heads + kv_head)


@inline
def value_panel(op: Instruction, block: int, kv_head: int, dimension: int) -> Pointer:
    index = (block * op.kv_heads + kv_head) * ceil_div(op.value_dim, PANEL) + dimension // PANEL
    return row_of(op.values, BLOCK_SIZE * PANEL >> op.paired_cache, index)


@routine
def cache(op: Instruction, row: int, block: int, offset: int) -> None:
    """Write one token's keys and values at `offset` in `block`.

    A value that is not finite is stored as 0, and its key as NaN instead. A tile also passes over
    tokens that some of its rows must not see. Their scores are masked, but their values only get a
    weight of 0, through which a NaN would reach whichever rows happened to share the tile.
    """
    for kv_head in range(op.kv_heads):
        keys = key_panel(op, block, kv_head) + offset
        _store_key(op, row_of(op.x, op.x_stride, row) + kv_head * op.depth, keys)
        value = row_of(op.y, op.y_stride, row) + kv_head * op.value_dim
        for at in range(0, op.value_dim, LANES):
            part = load_first(value + at, op.value_dim - at, 0)
            if op.paired_cache:
                part = rounded(part)
            finite = part - part == 0
            values = value_panel(op, block, kv_head, at) + at % PANEL
            _store_values(op, where(finite, part, 0), values, offset)
            if set_lanes(finite) != ALL_LANES:
                keys[0] = np.nan


@inline
def _store_key(op: Instruction, key: Pointer, column: Pointer) -> None:
    if not op.paired_cache:
        for dimension in range(op.depth):
            column[dimension * BLOCK_SIZE] = key[dimension]
        return
    for at in range(0, op.depth, 2 * LANES):
        first = rounded(load_first(key + at, op.depth - at, 0))
        second = rounded(load_first(key + (at + LANES), op.depth - at - LANES, 0))
        pairs = paired(first, second)
        for index in range(min(ceil_div(op.depth - at, 2), LANES)):
            column[(at // 2 + index) * BLOCK_SIZE] = lane(pairs, index)


@inline
def _store_values(op: Instruction, values: Vector, first_line: Pointer, token: int) -> None:
    if not op.paired_cache:
        store(first_line + token * PANEL, values)
        return
    # Another thread may be writing the other half of each word.
    halves = pointer(_address_of(first_line + token // 2 * PANEL), np.uint16) + (1 - token % 2)
    upper = view(values, np.uint32) >> 16
    for index in range(LANES):
        halves[2 * index] = lane(upper, index)


@primitive
def _address_of(base: Llvm) -> Typed:
    return types.int64, lambda _, builder, value: builder.ptrtoint(value, ir.IntType(64))
