"""Paged attention in plain JAX. Its loops run over the context in use.

It serves XLA's CPU devices, and on TPUs the layers that JAX's kernel cannot take.

A tile of queries is multiplied with a span of keys at one shape, whatever the batch. Spans begin
at multiples of their length, so a token's sums have one order in prefill and in decoding.
"""

import jax.numpy as jnp
from jax import Array, lax

from samplepool.workers.models.ops import AttentionLayer
from samplepool.workers.xla.batch import XlaBatch
from samplepool.workers.xla.sums import row_sums

_TILE = 8  # Queries.
_SPAN = 128  # Keys.
_FLOOR = -1e30  # A finite peak to start from, since the exp of -inf - -inf is NaN.


def attend(
    queries: Array, cache: Array, batch: XlaBatch, attention: AttentionLayer, sinks: Array | None
) -> Array:
    """`queries` is [tokens, kv heads, group, head_dim], and `sinks` is [kv heads, group].

    The cached values have to be finite.
    """
    tokens = len(queries)
    queries = jnp.pad(queries, [(0, _TILE), (0, 0), (0, 0), (0, 0)])

    def next_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, token, mixed = state
        first = batch.positions[token]
        row_stop = batch.row_starts[row + 1]
        count = jnp.minimum(_TILE, row_stop - token)
        tile = lax.dynamic_slice_in_dim(queries, token, _TILE)
        table = batch.block_tables[row]
        tile = _attend_tile(tile, cache, table, first, first + count, attention, sinks)
        # What lies past `count` is overwritten by the next tile, or is padding.
        mixed = lax.dynamic_update_slice_in_dim(mixed, tile, token, 0)
        next_row = jnp.where(token + count == row_stop, row + 1, row)
        return next_row, token + count, mixed

    start = jnp.int32(0), jnp.int32(0), jnp.zeros_like(queries)
    mixed = lax.while_loop(lambda state: state[0] < batch.row_count[0], next_tile, start)[2]
    return mixed[:tokens]


def _attend_tile(
    tile: Array,
    cache: Array,
    block_table: Array,
    first: Array,
    stop: Array,
    attention: AttentionLayer,
    sinks: Array | None,
) -> Array:
    """An online softmax over the spans of keys, for a row's positions `first` to `stop`."""
    _, kv_heads, group, head_dim = tile.shape
    block_size = cache.shape[1]
    span = max(_SPAN, block_size)
    queries = tile.swapaxes(0, 1).reshape(kv_heads, _TILE * group, head_dim)
    positions = first + jnp.arange(_TILE * group)[:, None] // group

    def next_span(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        columns = index * (span // block_size) + jnp.arange(span // block_size)
        blocks = block_table.at[columns].get(mode="clip")
        cached = lax.bitcast_convert_type(cache.at[blocks].get(mode="clip"), tile.dtype)
        keys, values = cached.reshape(span, kv_heads, 2, head_dim).transpose(2, 1, 0, 3)
        at = index * span + jnp.arange(span)
        visible = at <= positions
        if attention.window:
            visible &= at > positions - attention.window
        scores = jnp.einsum("hqd,hkd->hqk", queries, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(visible, scores * attention.scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        kept = jnp.exp(peak - new_peak)
        added = jnp.einsum(
            "hqk,hkd->hqd", weights.astype(tile.dtype), values, preferred_element_type=jnp.float32
        )
        return new_peak, total * kept + row_sums(weights), mixed * kept + added

    zeros = jnp.zeros((kv_heads, _TILE * group, 1), jnp.float32)
    start = zeros + _FLOOR, zeros, jnp.zeros(queries.shape, jnp.float32)
    if sinks is not None:  # A sink is like a first key whose value is 0.
        peak = jnp.maximum(jnp.tile(sinks, _TILE)[..., None], _FLOOR)
        start = peak, zeros + 1, start[2]
    oldest = jnp.maximum(first - attention.window + 1, 0) if attention.window else 0
    _, total, mixed = lax.fori_loop(oldest // span, (stop - 1) // span + 1, next_span, start)
    result: Array = (mixed / total).astype(tile.dtype)
    return result.reshape(kv_heads, _TILE, group, head_dim).swapaxes(0, 1)
