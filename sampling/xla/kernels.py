"""Traced functions that move, edit and measure logits.

Each sees one device's columns of [rows, width] arrays.
"""

import jax.numpy as jnp
from jax import Array, lax

from samplepool.sampling.primitives import Cutoff
from samplepool.sampling.xla import mass, maths
from samplepool.sampling.xla.fields import RowFields, unpack
from samplepool.sampling.xla.filters import scores_of
from samplepool.sampling.xla.padded import AXIS
from samplepool.sampling.xla.ranking import BlockRanking, down_to, each, shorter

WORD = 32


def take(table: Array, request: Array) -> Array:
    """Copy some rows. `request` is their numbers, and last an id from which on they become -inf."""
    ids = _first_id(table) + jnp.arange(table.shape[1], dtype=jnp.int32)
    return jnp.where(ids < request[-1], table.at[request[:-1]].get(mode="clip"), -jnp.inf)


def add(table: Array, entries: Array) -> Array:
    """`entries` is [3, few]: rows, ids and the bits of amounts. An id of -1 adds nothing."""
    columns = entries[1] - _first_id(table)
    columns = jnp.where(columns < 0, table.shape[1], columns)
    return table.at[entries[0], columns].add(maths.as_floats(entries[2]), mode="drop")


def put(table: Array, row: Array, values: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(table, values, row, 0)


def edit(logits: Array, seen: Array, bias: Array, banned: Array, words: Array) -> Array:
    """Bias, penalties and masks. `seen` is as in seen.py, and `banned` has a bit for each id."""
    fields = RowFields._make(column[:, None] for column in unpack(words))
    count = jnp.floor(seen)
    penalty = fields.repetition_penalty

    def scaled(logits: Array, now: Array) -> Array:
        changed = jnp.where(logits > 0, logits / penalty, logits * penalty)
        return jnp.where(now & (seen > 0), changed, logits)

    logits = scaled(jnp.where(fields.bias_last, logits, logits + bias), ~fields.repetition_last)
    lowered = logits - fields.frequency_penalty * count - fields.presence_penalty
    logits = scaled(jnp.where(count > 0, lowered, logits), fields.repetition_last)
    logits = jnp.where(fields.bias_last, logits + bias, logits)
    bits = (banned[:, :, None] >> jnp.arange(WORD, dtype=jnp.int32)) & 1
    return jnp.where(bits.reshape(logits.shape) == 1, -jnp.inf, logits)


def measure(logits: Array, fields: RowFields) -> Array:
    """[rows, 6 + width / 32]: the columns of reports.MEASURES, then a bit for each listed id."""
    whole = BlockRanking.of(logits)
    kept = Cutoff(fields.kept_logit, fields.kept_last_id)
    peak, tops = whole.peak()
    total = mass.as_float(whole.mass(maths.exp(scores_of(whole, peak, fields)), kept))
    logit = maths.as_floats(pick(logits, fields.token_id[:, None])[:, 0])
    logit = jnp.where(kept.keeps(logit, fields.token_id), logit, -jnp.inf)  # It may be forced.

    counts = jnp.where(jnp.isfinite(peak.logit), fields.listed, 0)
    short = whole.shortlist(tops)
    floor = lax.cond(
        short.holds(counts).all(), lambda: short.top(peak, counts), lambda: whole.top(peak, counts)
    )
    listed = whole.inside(shorter(whole.exactly(floor, counts), kept)) & each(counts > 0)
    bits = listed.reshape(len(logits), -1, WORD) << jnp.arange(WORD, dtype=jnp.int32)

    prefixes = shorter(down_to(logit), kept), shorter(down_to(floor), kept), kept
    sizes = [whole.tally(whole.inside(prefix)) for prefix in prefixes]
    measures = jnp.stack([*map(maths.as_bits, (peak.logit, total, logit)), *sizes], 1)
    return jnp.concatenate([measures, gather(bits.sum(2, jnp.int32))], 1)


def rank(logits: Array, token_ids: Array, words: Array) -> Array:
    """For [rows, n] ids that are padded with -1, [rows, 2n]: their logits' bits, then their ranks.

    A token that is not kept has the logit -inf.
    """
    fields = unpack(words)
    whole = BlockRanking.of(logits)
    kept = Cutoff(fields.kept_logit, fields.kept_last_id)
    found = maths.as_floats(pick(logits, token_ids)).T
    found = jnp.where(kept.keeps(found, token_ids.T), found, -jnp.inf)

    def count(column: Array, ranks: Array) -> Array:
        counts = whole.tally(whole.inside(shorter(down_to(found[column]), kept)))
        return lax.dynamic_update_slice_in_dim(ranks, counts[None], column, 0)

    columns = (token_ids >= 0).sum(1, jnp.int32).max()
    ranks = lax.fori_loop(jnp.int32(0), columns, count, jnp.zeros_like(token_ids.T))
    return jnp.concatenate([maths.as_bits(found), ranks]).T


def pick(logits: Array, token_ids: Array) -> Array:
    """The bits of the logits of [rows, n] ids."""
    columns = token_ids - _first_id(logits)
    found = maths.as_bits(jnp.take_along_axis(logits, columns, 1, mode="clip"))
    bits: Array = lax.psum(jnp.where((columns >= 0) & (columns < logits.shape[1]), found, 0), AXIS)
    return bits


def gather(values: Array) -> Array:
    whole: Array = lax.all_gather(values, AXIS, axis=1, tiled=True)
    return whole


def broadcast(words: Array) -> Array:
    """The first device's `words`, on every device."""
    first: Array = lax.psum(jnp.where(lax.axis_index(AXIS) == 0, words, 0), AXIS)
    return first


def _first_id(values: Array) -> Array:
    return lax.axis_index(AXIS) * values.shape[1]
