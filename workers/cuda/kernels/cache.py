"""The KV cache, and the kernel that rotates queries and keys by RoPE and fills it."""

# mypy: disable-error-code="untyped-decorator"
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool._integers import ceil_div
from samplepool.workers.cuda.inputs import CudaInputs
from samplepool.workers.cuda.kernels.numerics import narrow, widen
from samplepool.workers.cuda.schedule import BLOCK_SIZE
from samplepool.workers.cuda.target import Target

BLOCK = tl.constexpr(BLOCK_SIZE)
_TOKENS = 32


class CudaKVCache:
    """One stage's keys and values.

    The values are always finite, so attention may read a whole block and weight a part of it by 0.
    """

    def __init__(self, target: Target, layers: range, kv_heads: int, head_dim: int) -> None:
        self.kv_heads = kv_heads
        self.head_dim = head_dim
        self.block_bytes = (
            2 * len(layers) * kv_heads * BLOCK_SIZE * head_dim * target.dtype.itemsize
        )
        # By layer: keys and values, each [blocks, kv_heads, BLOCK_SIZE, head_dim].
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._target = target
        self._range = layers

    def allocate(self, blocks: int) -> None:
        """Replace the cache with an empty one of this many blocks."""
        self.layers.clear()
        shape = len(self._range), 2, blocks, self.kv_heads, BLOCK_SIZE, self.head_dim
        for layer, (keys, values) in zip(self._range, self._target.zeros(*shape), strict=True):
            self.layers[layer] = keys, values

    def write(
        self,
        layer: int,
        rope_table: torch.Tensor | None,
        inputs: CudaInputs,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
    ) -> torch.Tensor:
        """Cache the rotated keys and the values, and return the rotated queries."""
        tokens = len(queries)
        heads = queries.shape[1] // self.head_dim
        rotated = self._target.empty(*queries.shape)
        key_cache, value_cache = self.layers[layer]
        rotate_and_cache[ceil_div(tokens, _TOKENS), heads + self.kv_heads](
            queries,
            keys,
            values,
            rotated,
            key_cache,
            value_cache,
            rope_table,
            inputs.positions,
            inputs.destinations,
            tokens,
            heads,
            queries.stride(0),
            keys.stride(0),
            values.stride(0),
            HEAD_DIM=self.head_dim,
            DIMS=1 << (self.head_dim - 1).bit_length(),
            TOKENS=_TOKENS,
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
        query = _rotate(start, dim, inside, rope_table, position, HEAD_DIM)
        tl.store(rotated + (token * heads + head) * HEAD_DIM + dim, narrow(query, dtype), inside)
    else:
        kv_head = head - heads
        kv_heads = tl.num_programs(1) - heads
        block = tl.load(destinations + token, token < tokens, 0).to(tl.int64)
        value = tl.load(values + token * value_stride + kv_head * HEAD_DIM + dim, inside, 0.0)
        start = keys + token * key_stride + kv_head * HEAD_DIM
        key = _rotate(start, dim, inside, rope_table, position, HEAD_DIM)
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
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Load one head as float32, rotated by RoPE if there is a table."""
    x = widen(tl.load(start + dim, inside, 0.0))
    if rope_table is not None:
        half: tl.constexpr = HEAD_DIM // 2
        partner = widen(tl.load(start + (dim + half) % HEAD_DIM, inside, 0.0))
        entry = rope_table + position.to(tl.int64) * HEAD_DIM + dim % half
        cos = tl.load(entry, inside, 0.0)
        sin = tl.load(entry + half, inside, 0.0)
        x = x * cos + tl.where(dim < half, -partner, partner) * sin
    return x
