"""Paged attention. One compiled kernel serves prefill and decode, with one order over the keys.

Keys come in blocks, and blocks in segments, both at fixed positions. A softmax runs through each
segment from a fresh start, and the segments are folded from first to last: by one program as it
goes, or by the last of several to finish. A block or segment that a token cannot see leaves its
sums exactly as they were, so its neighbours in a tile do not matter.
"""

# mypy: disable-error-code="untyped-decorator"
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cuda.kernels.cache import BLOCK, CudaKVCache
from samplepool.workers.cuda.kernels.numerics import arrives_last, dot, narrow, widen
from samplepool.workers.cuda.schedule import (
    BLOCK_SIZE,
    FIELDS,
    SEGMENT_BLOCKS,
    SEGMENT_GROWTH,
    SPLIT_ROWS,
    WIDE_HEAD,
    AttentionSchedule,
)
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import AttentionLayer

_SPLIT_ROWS = tl.constexpr(SPLIT_ROWS)
_SEGMENT = tl.constexpr(SEGMENT_BLOCKS)
_GROWTH = tl.constexpr(SEGMENT_GROWTH)
_FIELDS = tl.constexpr(FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.
_WIDE_TILE_BYTES = 32_768
_FEWEST_KEYS = 16  # One tensor-core step.
_LOG2_E = tl.constexpr(math.log2(math.e))


class AttentionScratch:
    """What the layers of one schedule share on the GPU: the packs, and room for split items.

    Raises InvalidParameterError if even the smallest tile is too large for the GPU.
    """

    def __init__(self, target: Target, schedule: AttentionSchedule, head_dim: int) -> None:
        self.schedule = schedule
        self.dims = max(1 << (head_dim - 1).bit_length(), 16)
        self.keys, self.stages = _key_tile(target, self.dims, schedule.rows)
        self.packs = torch.tensor(schedule.packs, dtype=torch.int32).to(target.device)
        parts = schedule.max_parts * len(schedule.packs)
        self.partials = target.empty(parts, SPLIT_ROWS * (self.dims + 2), dtype=torch.float32)
        self.arrivals = target.zeros(parts, dtype=torch.int32)


@dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """Launches `attend` for one layer."""

    target: Target
    layer: AttentionLayer
    cache: CudaKVCache
    scratch: AttentionScratch
    sinks: torch.Tensor | None = None

    def __call__(self, queries: torch.Tensor, work: torch.Tensor) -> torch.Tensor:
        target = self.target
        layer = self.layer
        scratch = self.scratch
        schedule = scratch.schedule
        out = target.empty(*queries.shape)
        key_cache, value_cache = self.cache.layers[layer.layer]
        attend[len(schedule.packs), schedule.programs(len(queries))](
            queries,
            key_cache,
            value_cache,
            self.sinks,
            out,
            work,
            scratch.packs,
            scratch.partials,
            scratch.arrivals,
            len(layer.kv_head_of),
            layer.kv_heads,
            schedule.group,
            schedule.window,
            layer.scale * _LOG2_E.value,
            HEAD_DIM=layer.head_dim,
            DIMS=scratch.dims,
            ROWS=schedule.rows,
            KEYS=scratch.keys,
            num_warps=4 if scratch.dims * target.dtype.itemsize <= 256 else 8,
            num_stages=scratch.stages,
            **target.options,
        )
        return out


def _key_tile(target: Target, dims: int, rows: int) -> tuple[int, int]:
    """How many keys a program takes at once, and the stages of their loads.

    The first has a bearing on the bits, and so never follows from the batch or the shard.
    """
    head_bytes = dims * target.dtype.itemsize
    keys = BLOCK_SIZE if dims <= WIDE_HEAD else max(_WIDE_TILE_BYTES // head_bytes, _FEWEST_KEYS)
    fitting = target.shared_bytes // head_bytes  # Queries, keys and values.
    while rows + 2 * keys > fitting:
        keys //= 2
        if keys < _FEWEST_KEYS:
            problem = f"in {target.dtype}, heads of {dims} do not fit this GPU's shared memory"
            raise InvalidParameterError("dtype", f"{problem}; use bfloat16")
    if max(6 * keys, rows + 4 * keys) <= fitting:
        return keys, 3
    return keys, 2 if dims >= WIDE_HEAD and rows + 4 * keys <= fitting else 1


@triton.jit(do_not_specialize=["heads", "kv_heads", "group", "window"])
def attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    sinks: tl.tensor,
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
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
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
    row = tl.arange(0, ROWS)
    dim = tl.arange(0, DIMS)[None, :]
    key = tl.arange(0, KEYS)
    tiles: tl.constexpr = BLOCK // KEYS  # In a block.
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

        top, total_mass, total = _empty_softmax(ROWS, DIMS)
        while start < stop:
            end = start + tl.maximum(start // _GROWTH, _SEGMENT)
            peak, mass, mixed = _empty_softmax(ROWS, DIMS)
            # A block's id is read a round ahead. Read in its own round, it would take up one of
            # the pipeline's stages, and keys would no longer load while others are in use.
            first_block = tl.maximum(start, first_seen)
            page = tl.load(table + first_block)
            for tile in range(first_block * tiles, tl.minimum(end, stop) * tiles):
                at = (page.to(tl.int64) * kv_heads + kv_head) * (BLOCK * HEAD_DIM)
                if tiles > 1:
                    at += (tile - tile // tiles * tiles) * (KEYS * HEAD_DIM)
                page = tl.load(table + tl.minimum((tile + 1) // tiles, stop - 1))
                inside = key[:, None] * HEAD_DIM + dim
                keys = tl.load(key_cache + at + inside, dim < HEAD_DIM, 0.0)
                values = tl.load(value_cache + at + inside, dim < HEAD_DIM, 0.0)
                scores = dot(query, tl.trans(keys), tl.full((ROWS, KEYS), 0, tl.float32))
                behind = (own_position - tile * KEYS)[:, None] - key[None, :]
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
            result = _normalize(top, total_mass, total, sinks, first_head, row % group, own_heads)
            tl.store(out + origin + cells, narrow(result, out.dtype.element_ty), real)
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
                peaks, masses, sums = _fold_parts(
                    partials + first * size, pack_count * size, parts, few, tokens * group, dim
                )
                folded = _normalize(peaks, masses, sums, sinks, first_head, few % group, own_heads)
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
) -> tl.tuple:
    """Merge what the parts of a split item have stored, from first to last."""
    top, total_mass, total = _empty_softmax(_SPLIT_ROWS, dim.shape[1])
    used = row < rows
    sums = 2 * _SPLIT_ROWS + row[:, None] * dim.shape[1] + dim
    for _ in tl.range(parts, num_stages=1, loop_unroll_factor=4):
        peak = tl.load(part + row, used, 0.0, cache_modifier=".cg")
        mass = tl.load(part + _SPLIT_ROWS + row, used, 1.0, cache_modifier=".cg")
        mixed = tl.load(part + sums, used[:, None], 0.0, cache_modifier=".cg")
        top, total_mass, total = _fold(top, total_mass, total, peak, mass, mixed)
        part += stride
    return top, total_mass, total


@triton.jit
def _normalize(
    top: tl.tensor,
    total_mass: tl.tensor,
    total: tl.tensor,
    sinks: tl.tensor,
    first_head: tl.tensor,
    head: tl.tensor,
    own_heads: tl.tensor,
) -> tl.tensor:
    """A sink adds to the mass alone. If that overflows, 0 is the right result."""
    if sinks is not None:
        sink = tl.load(sinks + first_head + head, head < own_heads, 0.0)
        total_mass += tl.exp2(sink * _LOG2_E - top)
    return total / total_mass[:, None]
