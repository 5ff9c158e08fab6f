"""The KV cache, and the kernel that turns queries and keys by RoPE and fills it."""

# mypy: disable-error-code="untyped-decorator"
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samplepool.workers.cuda.inputs import Inputs
from samplepool.workers.cuda.kernels.numerics import narrow, widen
from samplepool.workers.cuda.schedule import BLOCK_SIZE
from samplepool.workers.cuda.target import Target

BLOCK = tl.constexpr(BLOCK_SIZE)
_TOKENS = 32


class Cache:
    """Its values are always finite, so attention may read a whole block and weigh a part by 0."""

    def __init__(self, target: Target, layers: range, kv_heads: int, head_dim: int) -> None:
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.block_bytes = (
            2 * len(layers) * kv_heads * BLOCK_SIZE * head_dim * target.dtype.itemsize
        )
        # By layer: keys and values, each [blocks, kv_heads, BLOCK_SIZE, head_dim].
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._target, self._range = target, layers

    def allocate(self, blocks: int) -> None:
        self.layers.clear()
        shape = len(self._range), 2, blocks, self.kv_heads, BLOCK_SIZE, self.head_dim
        for layer, (keys, values) in zip(self._range, self._target.zeros(*shape), strict=True):
            self.layers[layer] = keys, values

    def write(
        self,
        layer: int,
        waves: torch.Tensor | None,
        inputs: Inputs,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
    ) -> torch.Tensor:
        """Gives the queries, turned. `waves` is RoPE's table."""
        tokens, heads = len(queries), queries.shape[1] // self.head_dim
        turned = self._target.empty(*queries.shape)
        turn_and_cache[-(-tokens // _TOKENS), heads + self.kv_heads](
            queries,
            keys,
            values,
            turned,
            *self.layers[layer],
            waves,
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
        return turned


@triton.jit(do_not_specialize=["tokens", "heads"])
def turn_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    turned: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    waves: tl.tensor,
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
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head, dim = tl.program_id(1), tl.arange(0, DIMS)[None, :]
    inside = (token < tokens) & (dim < HEAD_DIM)
    dtype: tl.constexpr = turned.dtype.element_ty
    position = tl.load(positions + token, token < tokens, 0)
    if head < heads:
        start = queries + token * query_stride + head * HEAD_DIM
        query = _turn(start, dim, inside, waves, position, HEAD_DIM)
        tl.store(turned + (token * heads + head) * HEAD_DIM + dim, narrow(query, dtype), inside)
    else:
        kv_head, kv_heads = head - heads, tl.num_programs(1) - heads
        block = tl.load(destinations + token, token < tokens, 0).to(tl.int64)
        value = tl.load(values + token * value_stride + kv_head * HEAD_DIM + dim, inside, 0.0)
        start = keys + token * key_stride + kv_head * HEAD_DIM
        key, value = _turn(start, dim, inside, waves, position, HEAD_DIM), widen(value)
        # 0 x NaN is NaN, so a broken value would reach tokens that do not attend to it. It breaks
        # its key instead, which a mask does hide.
        broken = tl.sum(value * 0, 1, keep_dims=True) != 0
        key, value = tl.where(broken, float("nan"), key), tl.where(broken, 0.0, value)
        cell = ((block * kv_heads + kv_head) * BLOCK + position % BLOCK) * HEAD_DIM + dim
        tl.store(key_cache + cell, narrow(key, dtype), inside)
        tl.store(value_cache + cell, narrow(value, dtype), inside)


@triton.jit
def _turn(
    start: tl.tensor,
    dim: tl.tensor,
    inside: tl.tensor,
    waves: tl.tensor,
    position: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    x = widen(tl.load(start + dim, inside, 0.0))
    if waves is not None:
        half: tl.constexpr = HEAD_DIM // 2
        partner = widen(tl.load(start + (dim + half) % HEAD_DIM, inside, 0.0))
        wave = waves + position.to(tl.int64) * HEAD_DIM + dim % half
        cos, sin = tl.load(wave, inside, 0.0), tl.load(wave + half, inside, 0.0)
        x = x * cos + tl.where(dim < half, -partner, partner) * sin
    return x
