"""One layer's KV cache on one device: its shape, and how a step writes to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from samplepool.workers.models.ops import AttentionLayer
from samplepool.workers.xla import pallas
from samplepool.workers.xla.split import HeadGrid, padded


@dataclass(frozen=True)
class CacheLayout:
    """The layers of one model may differ in it. `seen` has the layer as each device sees it."""

    grid: HeadGrid
    head_dim: int  # With its padding. Values are padded to it too.
    window: int | None

    @classmethod
    def for_cpu(cls, seen: Sequence[AttentionLayer], unsplit: AttentionLayer) -> "CacheLayout":
        # Whole groups give attention's products one shape on every mesh.
        group = len(unsplit.kv_head_of) // unsplit.kv_heads
        kv_heads = max(own.kv_heads for own in seen)
        return cls(HeadGrid.of(seen, kv_heads, group), unsplit.head_dim, unsplit.window)

    @classmethod
    def for_tpu(cls, seen: Sequence[AttentionLayer], itemsize: int) -> "CacheLayout":
        most = max(own.kv_heads for own in seen)
        kv_heads, head_dim = pallas.padded_heads(most, seen[0].head_dim)
        grid = HeadGrid.of(seen, kv_heads, pallas.least_group(kv_heads, itemsize))
        return cls(grid, head_dim, seen[0].window)

    @property
    def token_shape(self) -> tuple[int, int]:
        """Each head's keys are followed by its values."""
        return 2 * self.grid.kv_heads, self.head_dim


def written(cache: Array, places: Array, keys: Array, values: Array) -> Array:
    """The cache with these keys and values, of [tokens, heads, size], written at `places`."""
    # A masked value still gets a weight of zero, which would pass on its NaN to earlier tokens
    # and to the block's next owner. So the key carries the NaN instead.
    finite = jnp.isfinite(values).all(-1, keepdims=True)
    values = padded(values, *keys.shape)
    pairs = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], 2)
    entry = cache.shape[2:]
    entries = padded(pairs.reshape(len(keys), -1, keys.shape[2]), 0, *entry)
    entries = lax.bitcast_convert_type(entries, cache.dtype)
    return cache.reshape(-1, *entry).at[places].set(entries, mode="drop").reshape(cache.shape)
