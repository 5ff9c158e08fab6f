"""Attention on TPUs, through JAX's ragged paged attention kernel, and the shapes that it needs."""

import jax.numpy as jnp
from jax import Array

from samplepool._integers import ceil_div, round_up
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.ops import AttentionLayer
from samplepool.workers.xla.batch import XlaBatch

_LANES = 128
_BLOCK_SIZES = (64, 128, 256, 512)
_TABLE_BYTES = 512 << 10  # The block tables live in scalar memory, and this is half of it.
_KEY_BYTES = 128 << 10  # One head's keys in a round of the kernel: 512 of Llama's.
_QUERIES = 16  # In a round. No bucket is smaller, so the rounds are alike in all of them.


def can_attend(attention: AttentionLayer) -> bool:
    """The kernel has no sinks. It loads keys with a stride, which Mosaic does for one lane tile."""
    return attention.sinks is None and attention.head_dim <= _LANES


def most_rows(seqs: int, tokens: int) -> int:
    """The most rows that the kernel sees in a step, once they are cut at multiples of `span`."""
    return min(tokens, 2 * seqs + tokens // _BLOCK_SIZES[0])


def span(block_size: int, itemsize: int) -> int:
    """The keys in a round of the kernel.

    The kernel rescales a query's result in every round up to the end of the row, even in those that
    lie wholly ahead of the query. We cut rows where a round ends, so that there are no such rounds,
    and a token's bits do not depend on the chunking.
    """
    return max(_KEY_BYTES // (_LANES * itemsize) // block_size, 1) * block_size


def block_size(rows: int, max_model_len: int) -> int:
    """The smallest whose block tables the kernel has room for."""
    for size in _BLOCK_SIZES:
        if 4 * rows * round_up(ceil_div(max_model_len, size), _LANES) <= _TABLE_BYTES:
            return size
    most = _TABLE_BYTES // 4 // rows // _LANES * _LANES * _BLOCK_SIZES[-1]
    problem = f"{max_model_len} is more than the {most} that a TPU's block tables have room for"
    raise InvalidParameterError("max_model_len", f"{problem}; lower it, or max_num_seqs")


def padded_heads(kv_heads: int, head_dim: int) -> tuple[int, int]:
    """The KV heads and head_dim, padded because the kernel copies whole tiles of the cache."""
    tiled = 1 << (kv_heads - 1).bit_length() if kv_heads < 8 else round_up(kv_heads, 8)
    return tiled, round_up(head_dim, _LANES)


def least_group(kv_heads: int, itemsize: int) -> int:
    """In float32 the kernel takes 4 key-value heads at a time, and a tile needs 8 query heads."""
    return 2 if itemsize == 4 and kv_heads > 4 else 1


def from_window(batch: XlaBatch, cache: Array, window: int) -> XlaBatch:
    """The batch without each row's rounds that lie wholly behind the window.

    The kernel reads a row from its start and only adds a mask, which would pass on a NaN from a
    block that another row has by now. So such blocks in the first round become block 0.
    """
    size = cache.shape[1]
    pages = _pages(cache)
    first = batch.row_lengths - jnp.diff(batch.row_starts)
    oldest = jnp.maximum(first - window + 1, 0) // size
    skipped = oldest // pages * pages
    width = min(ceil_div(window, size) + 2 * pages, batch.block_tables.shape[1])
    columns = skipped[:, None] + jnp.arange(width)
    blocks = jnp.take_along_axis(batch.block_tables, columns, 1, mode="clip")
    return batch._replace(
        row_lengths=batch.row_lengths - skipped * size,
        block_tables=jnp.where(columns < oldest[:, None], 0, blocks),
    )


def attend(queries: Array, cache: Array, batch: XlaBatch, attention: AttentionLayer) -> Array:
    """See `attention.attend`."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    tokens, _, _, head_dim = queries.shape
    mixed: Array = ragged_paged_attention(
        queries.reshape(tokens, -1, head_dim),
        cache,
        batch.row_lengths,
        batch.block_tables,
        batch.row_starts,
        batch.row_count,
        sm_scale=attention.scale,
        sliding_window=attention.window,
        num_kv_pages_per_block=min(_pages(cache), batch.block_tables.shape[1]),
        num_queries_per_block=_QUERIES,
    )
    return mixed.reshape(queries.shape)


def _pages(cache: Array) -> int:
    """The blocks in a round of the kernel."""
    return span(cache.shape[1], cache.dtype.itemsize) // cache.shape[1]
