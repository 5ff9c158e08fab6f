"""Paged attention with one order of operations for prefill and decode.

The cache is made of float32 panels, so both products run on tile.py:
  keys    [block, kv head, head_dim, 32 tokens]
  values  [block, kv head, chunk, 32 tokens, 32 dimensions]
Scores are kept whole. A running softmax would rescale at points that depend on the chunking.
"""

import numpy as np

from samplepool._integers import round_up
from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.maths import LOG2_E, exp2, maximum
from samplepool.sampling.cpu.memory import (
    Pointer,
    data,
    load,
    load_first,
    pointer,
    store,
    store_first,
)
from samplepool.sampling.cpu.simd import (
    ALL_LANES,
    LANES,
    lane,
    lane_numbers,
    max_lanes,
    set_lanes,
    splat,
    sum_lanes,
    where,
)
from samplepool.workers.cpu.kernels.activations import exp
from samplepool.workers.cpu.kernels.formats import PANEL, QUAD
from samplepool.workers.cpu.kernels.instructions import CpuInputs, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.rowwise import row_of
from samplepool.workers.cpu.kernels.tile import LINE_BYTES, TILE_ROWS, multiply

BLOCK_SIZE = PANEL
SPAN = 4 * TILE_ROWS  # The most tokens in one task.
_NEGLIGIBLE = -80  # Smaller weights, in base 2, would only make slow denormal products.


def head_bytes(head_dim: int, value_dim: int | None = None) -> tuple[int, int]:
    """What one head's keys take in one block, and what its values take."""
    value_panels = round_up(value_dim or head_dim, PANEL) // PANEL
    return round_up(head_dim, QUAD) * LINE_BYTES, value_panels * BLOCK_SIZE * LINE_BYTES


def scratch_floats(head_dim: int, max_model_len: int) -> int:
    """A thread's scratch space: each tile row's sums, softmax total, query and scores."""
    floats = TILE_ROWS * (PANEL + QUAD + head_dim + max_model_len + 3 * BLOCK_SIZE)
    return round_up(floats, LANES)


@inline
def block_table(op: Instruction, work: CpuInputs, token: int) -> Pointer:
    """That of the token's row."""
    tables = work.window_tables if op.in_window_pool else work.block_tables
    return data(tables[work.slots[token]])


@inline
def _lines(op: Instruction) -> int:
    """The lines of a panel of keys: head_dim, padded with zeros to whole quads, as queries are."""
    return ceil_div(op.depth, QUAD) * QUAD


@inline
def _key_panel(op: Instruction, block: int, kv_head: int) -> Pointer:
    return row_of(op.keys, _lines(op) * PANEL, block * op.kv_heads + kv_head)


@inline
def _value_panel(op: Instruction, block: int, kv_head: int, dimension: int) -> Pointer:
    index = (block * op.kv_heads + kv_head) * ceil_div(op.value_dim, PANEL) + dimension // PANEL
    return row_of(op.values, BLOCK_SIZE * PANEL, index)


@routine
def cache(op: Instruction, row: int, block: int, offset: int) -> None:
    """Write one token's keys and values at `offset` in `block`.

    A value that is not finite is stored as 0, and its key as NaN instead. A tile also passes over
    tokens that some of its rows must not see. Their scores are masked, but their values only get a
    weight of 0, through which a NaN would reach whichever rows happened to share the tile.
    """
    for kv_head in range(op.kv_heads):
        key = row_of(op.x, op.x_stride, row) + kv_head * op.depth
        value = row_of(op.y, op.y_stride, row) + kv_head * op.value_dim
        keys = _key_panel(op, block, kv_head)
        for dimension in range(op.depth):
            keys[dimension * BLOCK_SIZE + offset] = key[dimension]
        for dimension in range(0, op.value_dim, PANEL):
            values = _value_panel(op, block, kv_head, dimension) + offset * PANEL
            for at in range(dimension, min(dimension + PANEL, op.value_dim), LANES):
                part = load_first(value + at, op.value_dim - at, 0)
                finite = part - part == 0
                store(values + (at - dimension), where(finite, part, 0))
                if set_lanes(finite) != ALL_LANES:
                    keys[offset] = np.nan


@routine
def attend(op: Instruction, work: CpuInputs, task: int, scratch: Pointer) -> None:
    """Attention of one span of tokens, for the query heads that read one KV head.

    A tile's rows are (token, query head) pairs, so that those heads share each read of the cache.
    For each tile it scores all visible keys, takes the softmax, and sums the weighted values.
    """
    kv_head, span = divmod(task, len(work.spans) - 1)
    first_token = work.spans[span]
    first_heads = pointer(op.first_heads, np.int64)
    first_head = first_heads[kv_head]
    heads = first_heads[kv_head + 1] - first_heads[kv_head]
    table = block_table(op, work, first_token)
    start = work.positions[first_token]
    pairs = (work.spans[span + 1] - first_token) * heads
    sums = scratch
    scores = sums + TILE_ROWS * PANEL

    for first_pair in range(0, pairs, TILE_ROWS):
        height = min(TILE_ROWS, pairs - first_pair)
        stop_key = start + (first_pair + height - 1) // heads + 1
        first_block = max(start + first_pair // heads + 1 - op.window, 0) // BLOCK_SIZE
        blocks = (stop_key - 1) // BLOCK_SIZE + 1 - first_block
        stride = blocks * BLOCK_SIZE + LANES  # The extra vector keeps rows in different cache sets.
        queries = scores + TILE_ROWS * stride
        totals = queries + TILE_ROWS * _lines(op)
        for row in range(height):
            token, head = divmod(first_pair + row, heads)
            query = row_of(op.x, op.x_stride, first_token + token) + (first_head + head) * op.depth
            for at in range(0, _lines(op), LANES):
                padded = load_first(query + at, op.depth - at, 0)
                store_first(queries + (row * _lines(op) + at), _lines(op) - at, padded)

        _score(op, table + first_block, blocks, kv_head, height, queries, sums, scores, stride)
        for row in range(height):
            token, head = divmod(first_pair + row, heads)
            own_key = start + token - first_block * BLOCK_SIZE
            own_scores = scores + row * stride
            totals[row] = _softmax(op, own_scores, blocks * BLOCK_SIZE, own_key, first_head + head)

        keys = stop_key - first_block * BLOCK_SIZE
        for dimension in range(0, op.value_dim, PANEL):
            _mix(op, table + first_block, keys, kv_head, dimension, height, scores, stride, sums)
            for row in range(height):
                token, head = divmod(first_pair + row, heads)
                out = row_of(op.out, op.out_stride, first_token + token)
                for half in range(0, PANEL, LANES):
                    mixed = load(sums + (row * PANEL + half)) / totals[row]
                    column = (first_head + head) * op.value_dim + dimension + half
                    store_first(out + column, op.value_dim - dimension - half, mixed)


@inline
def _score(
    op: Instruction,
    table: Pointer,
    blocks: int,
    kv_head: int,
    height: int,
    queries: Pointer,
    sums: Pointer,
    scores: Pointer,
    stride: int,
) -> None:
    """scores[height, keys] = queries @ keys, block by block, prefetching the panel that follows."""
    for index in range(blocks):
        panel = _key_panel(op, table[index], kv_head)
        ahead = _value_panel(op, table[0], kv_head, 0)
        if index + 1 < blocks:
            ahead = _key_panel(op, table[index + 1], kv_head)
        multiply(height, queries, _lines(op), panel, op.depth, sums, np.bool_(False), ahead)
        for row in range(height):
            for half in range(0, PANEL, LANES):
                target = scores + (row * stride + index * BLOCK_SIZE + half)
                store(target, load(sums + (row * PANEL + half)))


@inline
def _softmax(op: Instruction, scores: Pointer, count: int, own_key: int, head: int) -> np.float32:
    """Turn scores into unnormalized weights, 0 for masked keys, and return their total."""
    first_key = max(own_key + 1 - op.window, 0)
    peaks = splat(np.float32(-np.inf))
    for at in range(0, count, LANES):
        keys = lane_numbers() + at
        seen = where((keys >= first_key) & (keys <= own_key), load(scores + at), -np.inf)
        store(scores + at, seen)
        peaks = maximum(seen, peaks)
    peak = max_lanes(peaks)
    scale = np.float32(op.scalar * LOG2_E)
    totals = splat(np.float32(0))
    for at in range(0, count, LANES):
        powers = (load(scores + at) - peak) * scale
        negligible = powers < _NEGLIGIBLE
        weights = where(negligible, 0, exp2(where(negligible, 0, powers)))
        store(scores + at, weights)
        totals += weights
    total: np.float32 = sum_lanes(totals)
    if op.bias:
        sink = pointer(op.bias, np.float32)[head]
        total += lane(exp(splat(sink - peak * op.scalar), 1.0), 0)
    return total


@inline
def _mix(
    op: Instruction,
    table: Pointer,
    keys: int,
    kv_head: int,
    dimension: int,
    height: int,
    weights: Pointer,
    stride: int,
    sums: Pointer,
) -> None:
    """sums[height, 32] = weights @ values, for the 32 dimensions that start at `dimension`."""
    for key in range(0, keys, BLOCK_SIZE):
        panel = _value_panel(op, table[key // BLOCK_SIZE], kv_head, dimension)
        ahead = _value_panel(op, table[0], kv_head, dimension + PANEL)
        if key + BLOCK_SIZE < keys:
            ahead = _value_panel(op, table[key // BLOCK_SIZE + 1], kv_head, dimension)
        depth = min(BLOCK_SIZE, keys - key)
        multiply(height, weights + key, stride, panel, depth, sums, key > 0, ahead)
