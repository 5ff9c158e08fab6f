"""Paged attention with one order of operations for prefill and decode.

Scores are kept whole. A running softmax would rescale at points that depend on the chunking.
With ROUNDED arithmetic, which needs a cache in bfloat16, the queries and the weights are rounded.
"""

from typing import NamedTuple

import numpy as np

from samplepool._integers import round_up
from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.maths import LOG2_E, exp2, maximum
from samplepool.sampling.cpu.memory import Pointer, load, load_first, pointer, store, store_first
from samplepool.sampling.cpu.simd import (
    LANES,
    Vector,
    lane,
    lane_numbers,
    max_lanes,
    splat,
    sum_lanes,
    view,
    where,
)
from samplepool.workers.cpu.kernels.activations import exp
from samplepool.workers.cpu.kernels.instructions import ROUNDED, CpuInputs, Instruction
from samplepool.workers.cpu.kernels.integers import ceil_div
from samplepool.workers.cpu.kernels.kv_cache import BLOCK_SIZE, block_table, key_panel, value_panel
from samplepool.workers.cpu.kernels.matrices.bfloat16 import round_row, store_rounded
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.tile import (
    FLOATS_BY_FLOATS,
    FLOATS_BY_PAIRS,
    PAIRS_BY_PAIRS,
    TILE_ROWS,
    multiply,
    takes_pairs,
)
from samplepool.workers.cpu.kernels.rowwise import row_of

SPAN = 4 * TILE_ROWS  # The most tokens in one task.
_NEGLIGIBLE = -80  # Smaller weights, in base 2, would only make slow denormal products.
_NEGLIGIBLE_ROUNDED = -50  # As `bfloat16.SMALLEST`.


class QueryTile(NamedTuple):
    """Its rows are (token, query head) pairs, so that a KV head's readers share each read."""

    kv_head: int
    first_head: int
    heads: int  # That read this KV head.
    first_token: int  # Pairs are counted from this token of the step.
    position: int  # Of that token.
    first_pair: int
    height: int
    table: Pointer  # From the first block that any of its rows can see.
    first_key: int  # The position at which that block starts.
    keys: int  # From there to the last that any of its rows can see.


def score_floats(max_model_len: int) -> int:
    """The longest row of scores."""
    return round_up(max_model_len, BLOCK_SIZE) + LANES


def scratch_floats(head_dim: int, max_model_len: int) -> int:
    """A thread's scratch space: each tile row's sums, query and scores."""
    return TILE_ROWS * (PANEL + round_up(head_dim, PANEL) + score_floats(max_model_len))


@inline
def count_heads(op: Instruction, kv_head: int) -> int:
    first_heads = pointer(op.first_heads, np.int64)
    return int(first_heads[kv_head + 1] - first_heads[kv_head])


@inline
def query_tile(
    op: Instruction, work: CpuInputs, kv_head: int, first_token: int, first_pair: int, height: int
) -> QueryTile:
    heads = count_heads(op, kv_head)
    position = int(np.int64(work.positions[first_token]))
    first_block = max(position + first_pair // heads + 1 - op.window, 0) // BLOCK_SIZE
    stop_key = position + (first_pair + height - 1) // heads + 1
    return QueryTile(
        kv_head=kv_head,
        first_head=pointer(op.first_heads, np.int64)[kv_head],
        heads=heads,
        first_token=first_token,
        position=position,
        first_pair=first_pair,
        height=height,
        table=block_table(op, work, first_token) + first_block,
        first_key=first_block * BLOCK_SIZE,
        keys=stop_key - first_block * BLOCK_SIZE,
    )


@routine
def attend(op: Instruction, work: CpuInputs, task: int, scratch: Pointer) -> None:
    """Attention of one span of tokens, for the query heads that read one KV head.

    For each tile it scores all visible keys, takes the softmax, and sums the weighted values.
    """
    kv_head, span = divmod(task, len(work.spans) - 1)
    first_token = work.spans[span]
    pairs = (work.spans[span + 1] - first_token) * count_heads(op, kv_head)
    scores = scratch + TILE_ROWS * (PANEL + _query_floats(op))
    for first_pair in range(0, pairs, TILE_ROWS):
        height = min(TILE_ROWS, pairs - first_pair)
        tile = query_tile(op, work, kv_head, first_token, first_pair, height)
        blocks = ceil_div(tile.keys, BLOCK_SIZE)
        stride = blocks * BLOCK_SIZE + LANES  # The extra vector keeps rows in different cache sets.
        score(op, tile, np.int64(0), blocks, scores, stride, scratch)
        for row in range(height):
            softmax(op, tile, row, scores + row * stride)
        for dimension in range(0, op.value_dim, PANEL):
            mix(op, tile, dimension, scores, stride, scratch)


@inline
def _query_floats(op: Instruction) -> int:
    return ceil_div(op.depth, PANEL) * PANEL


@inline
def _operands(op: Instruction) -> np.int64:
    if takes_pairs(op):
        return np.int64(PAIRS_BY_PAIRS)
    return np.int64(FLOATS_BY_PAIRS if op.paired_cache else FLOATS_BY_FLOATS)


@routine
def score(
    op: Instruction,
    tile: QueryTile,
    first_block: int | np.int64,
    stop_block: int,
    scores: Pointer,
    stride: int,
    queries: Pointer,
) -> None:
    """scores[height, keys] = queries @ keys, for some of the tile's blocks."""
    length = _query_floats(op)
    for row in range(tile.height):
        token, head = divmod(tile.first_pair + row, tile.heads)
        own = row_of(op.x, op.x_stride, tile.first_token + token)
        own += (tile.first_head + head) * op.depth
        if op.arithmetic == ROUNDED:
            round_row(own, queries + row * length, op.depth)
            continue
        for at in range(0, length, LANES):
            store(queries + (row * length + at), load_first(own + at, op.depth - at, 0))
    for index in range(first_block, stop_block):
        panel = key_panel(op, tile.table[index], tile.kv_head)
        ahead = value_panel(op, tile.table[0], tile.kv_head, 0)
        if index + 1 < stop_block:
            ahead = key_panel(op, tile.table[index + 1], tile.kv_head)
        sums = scores + index * BLOCK_SIZE, stride, np.bool_(False)
        multiply(_operands(op), tile.height, queries, length, panel, op.depth, *sums, ahead)


@routine
def softmax(op: Instruction, tile: QueryTile, row: int, scores: Pointer) -> None:
    """Turn a row's scores into unnormalized weights, 0 for masked keys. Their total follows."""
    token, head = divmod(tile.first_pair + row, tile.heads)
    count = ceil_div(tile.keys, BLOCK_SIZE) * BLOCK_SIZE
    own_key = tile.position + token - tile.first_key
    first_key = max(own_key + 1 - op.window, 0)
    for at in range(0, first_key, LANES):
        store(scores + at, where(lane_numbers() + at < first_key, -np.inf, load(scores + at)))
    for at in range(own_key // LANES * LANES, count, LANES):
        store(scores + at, where(lane_numbers() + at > own_key, -np.inf, load(scores + at)))
    peaks = other_peaks = splat(np.float32(-np.inf))
    for at in range(0, count, 2 * LANES):
        peaks = maximum(load(scores + at), peaks)
        other_peaks = maximum(load(scores + (at + LANES)), other_peaks)
    peak = max_lanes(maximum(peaks, other_peaks))

    scale = np.float32(op.scalar * LOG2_E)
    totals = splat(np.float32(0))
    if op.arithmetic == ROUNDED:
        for at in range(0, count, 2 * LANES):
            first = _rounded_weights((load(scores + at) - peak) * scale)
            second = _rounded_weights((load(scores + (at + LANES)) - peak) * scale)
            store_rounded(scores, at, first, second)
            totals += first + second
    else:
        for at in range(0, count, LANES):
            weights = _weights((load(scores + at) - peak) * scale, _NEGLIGIBLE)
            store(scores + at, weights)
            totals += weights
    scores[count] = sum_lanes(totals)
    if op.bias:
        sink = pointer(op.bias, np.float32)[tile.first_head + head]
        scores[count] += lane(exp(splat(sink - peak * op.scalar), 1.0), 0)


@inline
def _weights(powers: Vector, least: int) -> Vector:
    negligible = powers < least
    return where(negligible, 0, exp2(where(negligible, 0, powers)))


@inline
def _rounded_weights(powers: Vector) -> Vector:
    """Quicker than `bfloat16.rounded`. A tie rounds up, and a NaN from exp2 stays one."""
    bits = view(_weights(powers, _NEGLIGIBLE_ROUNDED), np.uint32)
    return view((bits + 0x8000) & 0xFFFF0000, np.float32)


@routine
def mix(
    op: Instruction, tile: QueryTile, dimension: int, weights: Pointer, stride: int, sums: Pointer
) -> None:
    """Write weights @ values over their total, for the 32 dimensions from `dimension` on."""
    blocks = ceil_div(tile.keys, BLOCK_SIZE)
    block_words = BLOCK_SIZE // 2 if takes_pairs(op) else BLOCK_SIZE
    for index in range(blocks):
        panel = value_panel(op, tile.table[index], tile.kv_head, dimension)
        ahead = value_panel(op, tile.table[0], tile.kv_head, dimension + PANEL)
        if index + 1 < blocks:
            ahead = value_panel(op, tile.table[index + 1], tile.kv_head, dimension)
        rows = tile.height, weights + index * block_words, stride
        depth = min(BLOCK_SIZE, tile.keys - index * BLOCK_SIZE)
        multiply(_operands(op), *rows, panel, depth, sums, np.int64(PANEL), index > 0, ahead)
    for row in range(tile.height):
        token, head = divmod(tile.first_pair + row, tile.heads)
        total = weights[row * stride + blocks * BLOCK_SIZE]
        out = row_of(op.out, op.out_stride, tile.first_token + token)
        out += (tile.first_head + head) * op.value_dim
        for at in range(dimension, dimension + PANEL, LANES):
            mixed = load(sums + (row * PANEL + at - dimension)) / total
            store_first(out + at, op.value_dim - at, mixed)
