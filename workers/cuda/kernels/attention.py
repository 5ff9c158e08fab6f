"""Paged attention. One compiled kernel serves prefill and decode, with one order over the keys.

Keys come in blocks, and blocks in segments, both at fixed positions. A softmax runs through each
segment from a fresh start, and the segments are folded from first to last: by one program as it
goes, or by the last of several to finish. A block or segment that a token cannot see leaves its
sums exactly as they were, so its neighbours in a tile do not matter.
"""

# mypy: disable-error-code="untyped-decorator"
import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool.workers.cuda.kernels.cache import BLOCK, CudaKVCache
from samplepool.workers.cuda.kernels.numerics import arrives_last, dot, narrow, widen
from samplepool.workers.cuda.schedule import (
    BLOCK_SIZE,
    FIELDS,
    QUERY_ROWS,
    SEGMENT_BLOCKS,
    SEGMENT_GROWTH,
    SPLIT_ROWS,
    AttentionSchedule,
)
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import AttentionLayer

_ROWS = tl.constexpr(QUERY_ROWS)
_SPLIT_ROWS = tl.constexpr(SPLIT_ROWS)
_SEGMENT = tl.constexpr(SEGMENT_BLOCKS)
_GROWTH = tl.constexpr(SEGMENT_GROWTH)
_FIELDS = tl.constexpr(FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.
_NO_WINDOW = 2**30


class PagedAttention:
    """Launches `attend` for any layer of the cache. It holds the scratch space for split items."""

    def __init__(self, target: Target, cache: CudaKVCache, schedule: AttentionSchedule) -> None:
        self.cache = cache
        self._target = target
        self._schedule = schedule
        self._dims = max(1 << (cache.head_dim - 1).bit_length(), 16)
        self._packs = torch.tensor(schedule.packs, dtype=torch.int32).to(target.device)
        parts = schedule.max_parts * len(schedule.packs)
        self._partials = target.empty(parts, SPLIT_ROWS * (self._dims + 2), dtype=torch.float32)
        self._arrivals = target.zeros(parts, dtype=torch.int32)

    def __call__(
        self, layer: AttentionLayer, work: torch.Tensor, queries: torch.Tensor
    ) -> torch.Tensor:
        target = self._target
        cache = self.cache
        schedule = self._schedule
        out = target.empty(*queries.shape)
        tile_bytes = BLOCK_SIZE * self._dims * target.dtype.itemsize
        key_cache, value_cache = cache.layers[layer.layer]
        attend[len(schedule.packs), schedule.programs(len(queries))](
            queries,
            key_cache,
            value_cache,
            out,
            work,
            self._packs,
            self._partials,
            self._arrivals,
            len(layer.kv_head_of),
            cache.kv_heads,
            schedule.group,
            min(layer.window or _NO_WINDOW, _NO_WINDOW),
            layer.scale * math.log2(math.e),
            HEAD_DIM=cache.head_dim,
            DIMS=self._dims,
            num_warps=4 if tile_bytes <= 16_384 else 8,
            num_stages=3 if 6 * tile_bytes <= target.shared_bytes else 1,
            **target.options,
        )
        return out


@triton.jit(do_not_specialize=["heads", "kv_heads", "group", "window"])
def attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    packs: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Attention for the items in `work`. The grid is [packs, programs that share the items].

    A tile's rows are (token, query head) pairs. An online softmax keeps three things for each: the
    highest score (`peak`), the sum of the weights (`mass`), and the weighted values (`mixed`).
    `top`, `total_mass` and `total` are the same over the segments that have been folded.
    """
    if CHAINED:
        gdc_wait()
    pack = tl.program_id(0)
    pack_count = tl.num_programs(0)
    kv_head = tl.load(packs + 3 * pack)
    first_head = tl.load(packs + 3 * pack + 1)
    own_heads = tl.load(packs + 3 * pack + 2)
    row = tl.arange(0, _ROWS)
    dim = tl.arange(0, DIMS)[None, :]
    key = tl.arange(0, BLOCK)
    for item in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        line = work + (item + 1) * _FIELDS  # See `schedule.WorkItem`.
        token = tl.load(line)
        tokens = tl.load(line + 1)
        position = tl.load(line + 2)
        table = work + tl.load(line + 3)
        start = tl.load(line + 4)
        stop = tl.load(line + 5)
        first_part = tl.load(line + 6)
        parts = tl.load(line + 7)
        origin = (token.to(tl.int64) * heads + first_head) * HEAD_DIM
        cells, real = _cells(row, dim, tokens, heads, group, own_heads, HEAD_DIM)
        query = tl.load(queries + origin + cells, real, 0.0)
        own_position = position + row // group
        first_seen = tl.maximum(position - window + 1, 0) // BLOCK

        top, total_mass, total = _empty_softmax(_ROWS, DIMS)
        while start < stop:
            end = start + tl.maximum(start // _GROWTH, _SEGMENT)
            peak, mass, mixed = _empty_softmax(_ROWS, DIMS)
            # A block's id is read a round ahead. Read in its own round, it would take up one of
            # the pipeline's stages, and keys would no longer load while others are in use.
            page = tl.load(table + tl.maximum(start, first_seen))
            for block in range(tl.maximum(start, first_seen), tl.minimum(end, stop)):
                at = (page.to(tl.int64) * kv_heads + kv_head) * (BLOCK * HEAD_DIM)
                page = tl.load(table + tl.minimum(block + 1, stop - 1))
                inside = key[:, None] * HEAD_DIM + dim
                keys = tl.load(key_cache + at + inside, dim < HEAD_DIM, 0.0)
                values = tl.load(value_cache + at + inside, dim < HEAD_DIM, 0.0)
                scores = dot(query, tl.trans(keys), tl.full((_ROWS, BLOCK), 0, tl.float32))
                behind = (own_position - block * BLOCK)[:, None] - key[None, :]
                seen = behind.to(tl.uint32, bitcast=True) < window.to(tl.uint32)
                scores = tl.where(seen, scores * scale, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                kept = tl.exp2(peak - higher)
                peak = higher
                weights = narrow(tl.exp2(scores - peak[:, None]), values.dtype)
                mass = mass * kept + tl.sum(widen(weights), 1)
                mixed = dot(weights, values, mixed * kept[:, None])
            top, total_mass, total = _fold(top, total_mass, total, peak, mass, mixed)
            start = end

        if parts == 1:
            result = narrow(total / total_mass[:, None], out.dtype.element_ty)
            tl.store(out + origin + cells, result, real)
        else:
            size: tl.constexpr = _SPLIT_ROWS * (DIMS + 2)  # Peaks, masses, then the sums.
            own = partials + (item * pack_count + pack) * size
            used = row < tokens * group
            tl.store(own + row, top, used)
            tl.store(own + _SPLIT_ROWS + row, total_mass, used)
            tl.store(own + 2 * _SPLIT_ROWS + row[:, None] * DIMS + dim, total, used[:, None])
            first = first_part * pack_count + pack
            if arrives_last(arrivals + first, parts):
                few = tl.arange(0, _SPLIT_ROWS)
                folded = _fold_parts(
                    partials + first * size, pack_count * size, parts, few, tokens * group, dim
                )
                places, wanted = _cells(few, dim, tokens, heads, group, own_heads, HEAD_DIM)
                tl.store(out + origin + places, narrow(folded, out.dtype.element_ty), wanted)
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def _cells(
    row: tl.tensor,
    dim: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    own_heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """The offsets of a tile's queries or outputs, and a mask that is false for its padding."""
    token = (row // group)[:, None]
    head = (row % group)[:, None]
    real = (token < tokens) & (head < own_heads) & (dim < HEAD_DIM)
    return (token * heads + head) * HEAD_DIM + dim, real


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS,), _NO_PEAK, tl.float32)
    mass = tl.full((ROWS,), 0, tl.float32)
    return peak, mass, tl.full((ROWS, DIMS), 0, tl.float32)


@triton.jit
def _fold(
    top: tl.tensor,
    total_mass: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
) -> tl.tuple:
    """Merge a segment into the total. It is elementwise, so any layout gives the same bits."""
    higher = tl.maximum(top, peak)
    old = tl.exp2(top - higher)
    new = tl.exp2(peak - higher)
    return higher, total_mass * old + mass * new, total * old[:, None] + mixed * new[:, None]


@triton.jit
def _fold_parts(
    part: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    """Merge what the parts of a split item have stored, from first to last, and normalize it."""
    top, total_mass, total = _empty_softmax(_SPLIT_ROWS, dim.shape[1])
    used = row < rows
    sums = 2 * _SPLIT_ROWS + row[:, None] * dim.shape[1] + dim
    for _ in tl.range(parts, num_stages=1, loop_unroll_factor=4):
        peak = tl.load(part + row, used, 0.0, cache_modifier=".cg")
        mass = tl.load(part + _SPLIT_ROWS + row, used, 1.0, cache_modifier=".cg")
        mixed = tl.load(part + sums, used[:, None], 0.0, cache_modifier=".cg")
        top, total_mass, total = _fold(top, total_mass, total, peak, mass, mixed)
        part += stride
    return total / total_mass[:, None]
