"""The KV cache, and the kernel that rotates queries and keys by RoPE and fills it."""

# mypy: disable-error-code="untyped-decorator"
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.capacity import CacheCosts
from samplepool.workers.cuda.kernels.numerics import narrow, widen
from samplepool.workers.cuda.schedule import BLOCK_SIZE
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import AttentionLayer

BLOCK = tl.constexpr(BLOCK_SIZE)
_TOKENS = 32
_ELEMENTS = 4096  # Wide heads get fewer tokens to a program.


class CudaKVCache:
    """One stage's keys and values. The layers that have `window` take blocks from their own pool.

    The values are always finite, so attention may read a whole block and weight a part of it by 0.
    """

    def __init__(
        self, target: Target, layers: Iterable[AttentionLayer], window: int | None
    ) -> None:
        # By layer: keys and values, each [blocks, kv_heads, BLOCK_SIZE, head_dim].
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._target = target
        self._window = window
        # The layers that share an allocation, by whether they are pooled and by a block's shape.
        self._alike: dict[tuple[bool, tuple[int, ...]], list[int]] = defaultdict(list)
        block_bytes = {False: 0, True: 0}
        for layer in layers:
            shape = layer.kv_heads, BLOCK_SIZE, layer.head_dim
            self._alike[self.is_pooled(layer), shape].append(layer.layer)
            block_bytes[self.is_pooled(layer)] += 2 * math.prod(shape) * target.dtype.itemsize
        self.costs = CacheCosts(
            block_size=BLOCK_SIZE,
            block_bytes=block_bytes[False],
            window=window,
            window_block_bytes=block_bytes[True],
        )

    def is_pooled(self, layer: AttentionLayer) -> bool:
        """Whether it finds its blocks by `FlatBatch.window_tables`."""
        return self._window is not None and layer.window == self._window

    def allocate(self, blocks: int, window_blocks: int) -> None:
        """Replace the cache with an empty one whose two pools have so many blocks."""
        self.layers.clear()
        for (is_pooled, shape), layers in self._alike.items():
            own_blocks = window_blocks if is_pooled else blocks
            tensors = self._target.zeros(len(layers), 2, own_blocks, *shape)
            for layer, (keys, values) in zip(layers, tensors, strict=True):
                self.layers[layer] = keys, values

    def write(
        self,
        layer: AttentionLayer,
        rope_table: torch.Tensor | None,
        positions: torch.Tensor,
        destinations: torch.Tensor,
        queries: torch.Tensor,
        keys: torch.Tensor | None = None,
        values: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Cache the rotated keys and the values, if there are any. Returns the rotated queries."""
        tokens = len(queries)
        heads = len(layer.kv_head_of)
        kv_heads = 0 if keys is None else layer.kv_heads
        dims = 1 << (layer.head_dim - 1).bit_length()
        per_program = min(_ELEMENTS // dims, _TOKENS)
        rotated = self._target.empty(*queries.shape)
        key_cache, value_cache = self.layers[layer.layer]
        rotate_and_cache[ceil_div(tokens, per_program), heads + kv_heads](
            queries,
            keys,
            values,
            rotated,
            key_cache,
            value_cache,
            rope_table,
            positions,
            destinations,
            tokens,
            heads,
            *(0 if operand is None else operand.stride(0) for operand in (queries, keys, values)),
            HEAD_DIM=layer.head_dim,
            FREQUENCIES=0 if rope_table is None else rope_table.shape[2],
            DIMS=dims,
            TOKENS=per_program,
            num_warps=8,
            **self._target.options,
        )
        return rotated


@triton.jit(do_not_specialize=["tokens", "heads"])
def rotate_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotated: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    rope_table: tl.tensor,
    positions: tl.tensor,
    destinations: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program handles one head of TOKENS tokens: the query heads come first, then the KV heads.

    RoPE is applied here so that it costs no launch of its own.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head = tl.program_id(1)
    dim = tl.arange(0, DIMS)[None, :]
    inside = (token < tokens) & (dim < HEAD_DIM)
    dtype: tl.constexpr = rotated.dtype.element_ty
    position = tl.load(positions + token, token < tokens, 0)
    if head < heads:
        start = queries + token * query_stride + head * HEAD_DIM
        query = _rotate(start, dim, inside, rope_table, position, FREQUENCIES)
        tl.store(rotated + (token * heads + head) * HEAD_DIM + dim, narrow(query, dtype), inside)
    elif keys is not None:
        kv_head = head - heads
        kv_heads = tl.num_programs(1) - heads
        block = tl.load(destinations + token, token < tokens, 0).to(tl.int64)
        value = tl.load(values + token * value_stride + kv_head * HEAD_DIM + dim, inside, 0.0)
        start = keys + token * key_stride + kv_head * HEAD_DIM
        key = _rotate(start, dim, inside, rope_table, position, FREQUENCIES)
        value = widen(value)
        # 0 x NaN is NaN, so a broken value would reach tokens that do not attend to it. It breaks
        # its key instead, which a mask does hide.
        broken = tl.sum(value * 0, 1, keep_dims=True) != 0
        key = tl.where(broken, float("nan"), key)
        value = tl.where(broken, 0.0, value)
        cell = ((block * kv_heads + kv_head) * BLOCK + position % BLOCK) * HEAD_DIM + dim
        tl.store(key_cache + cell, narrow(key, dtype), inside)
        tl.store(value_cache + cell, narrow(value, dtype), inside)


@triton.jit
def _rotate(
    start: tl.tensor,
    dim: tl.tensor,
    inside: tl.tensor,
    rope_table: tl.tensor,
    position: tl.tensor,
    FREQUENCIES: tl.constexpr,
) -> tl.tensor:
    """Load one head as float32, rotated by RoPE if there is a table. See `rope.Rope`."""
    x = widen(tl.load(start + dim, inside, 0.0))
    if rope_table is not None:
        turned: tl.constexpr = 2 * FREQUENCIES
        turns = inside & (dim < turned)
        partner = widen(tl.load(start + (dim + FREQUENCIES) % turned, turns, 0.0))
        entry = rope_table + position.to(tl.int64) * turned + dim % FREQUENCIES
        cos = tl.load(entry, turns, 1.0)
        sin = tl.load(entry + FREQUENCIES, turns, 0.0)
        x = x * cos + tl.where(dim < FREQUENCIES, -partner, partner) * sin
    return x
