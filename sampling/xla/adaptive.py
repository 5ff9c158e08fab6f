"""Top-n-sigma, typical-p, epsilon and eta, traced: the filters that adapt to a row's statistics.

Together with the other filters they keep a band of the ranking: a cutoff, less the logits above a
ceiling. A row that has one is masked down to its band, and then drawn from with no filter.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samplepool.sampling.primitives import Cutoff, Peak
from samplepool.sampling.xla import mass, maths
from samplepool.sampling.xla.fields import RowFields, unpack
from samplepool.sampling.xla.filters import floor_within, scores_of
from samplepool.sampling.xla.padded import AXIS
from samplepool.sampling.xla.ranking import LOWEST, BlockRanking, down_to, each

_EXPONENT = 0x7F800000


def keep(logits: Array, words: Array) -> Array:
    """Mask what lies outside each row's band. A NaN or +inf stays, and so still breaks its row."""
    fields = unpack(words)
    ranking = BlockRanking.of(logits)
    outside = ~ranking.inside(Cutoff(fields.kept_logit, fields.kept_last_id))
    outside |= ranking.logits > each(fields.ceiling)
    masked = jnp.where(outside & (ranking.logits < jnp.inf), -jnp.inf, ranking.logits)
    return masked.reshape(logits.shape)


def sigma_floor(logits: Array, fields: RowFields) -> Array:
    """[rows, 1]: the bits of the least logit that top-n-sigma keeps."""
    ranking = BlockRanking.of(logits)
    peak, lowest = _extremes(ranking)
    unmasked = ranking.logits > -jnp.inf
    count = ranking.tally(unmasked).astype(jnp.float32)

    def mean_of(values: Array) -> Array:
        return mass.as_float(ranking.mass(values, down_to(ranking.floor))) / count

    # Gaps to the peak, as shares of a power of two above the largest. Eighths cannot overflow.
    extent = jnp.maximum(peak / 8 - lowest / 8, 2.0**-100)
    unit = 2 * maths.as_floats(maths.as_bits(extent) & _EXPONENT)
    gaps = jnp.where(unmasked, (each(peak / 8) - ranking.logits / 8) * each(1 / unit), 0)
    deviations = gaps - each(lax.optimization_barrier(mean_of(gaps)))
    sigma = jnp.sqrt(mean_of(deviations * deviations)) * unit * 8
    gap = jnp.where(fields.top_n_sigma > 0, -fields.top_n_sigma * sigma, -np.inf)
    return maths.as_bits(floor_within(peak, gap))[:, None]


def band(logits: Array, fields: RowFields) -> Array:
    """[rows, 2]: the bits of the least and largest logit left by typical-p, epsilon and eta."""
    ranking = BlockRanking.of(logits)
    is_typical = fields.live & (fields.typical_rest > 0)
    ranking = _if_any(is_typical, lambda: _typical(ranking, fields, is_typical), ranking)

    def apply_threshold(number: Array, ranking: BlockRanking) -> BlockRanking:
        is_eta = number == 1
        log_least = jnp.where(is_eta, fields.log_eta, fields.log_epsilon)
        uses = fields.live & (log_least > -jnp.inf)
        return _if_any(uses, lambda: _likely_enough(ranking, fields, log_least, is_eta), ranking)

    ceiling, least = _extremes(lax.fori_loop(0, 2, apply_threshold, ranking))
    return jnp.stack([maths.as_bits(least), maths.as_bits(ceiling)], 1)


def _if_any(rows: Array, change: Callable[[], Array], ranking: BlockRanking) -> BlockRanking:
    """`change` gives new logits, which have to be the old ones for all but `rows`."""
    return ranking._replace(logits=lax.cond(rows.any(), change, lambda: ranking.logits))


def _typical(ranking: BlockRanking, fields: RowFields, rows: Array) -> Array:
    """A token's surprise is as far from the entropy as its score is from the mean score."""
    peak, weights, total, mean = _moments(ranking, fields)
    # The barrier keeps the product from being fused into some of the subtractions only.
    center = lax.optimization_barrier(mean * fields.temperature)
    closeness = ranking._replace(logits=-jnp.abs(ranking.logits - each(peak) - each(center)))
    target = mass.share_of(total, fields.typical_p, fields.typical_rest)
    least = closeness.reaching(weights, ranking.floor, jnp.where(rows, 0, LOWEST), target)
    return jnp.where(each(rows) & (closeness.logits < each(least)), -jnp.inf, ranking.logits)


def _likely_enough(
    ranking: BlockRanking, fields: RowFields, log_least: Array, is_eta: Array
) -> Array:
    """A token's probability is its weight over the total, and the entropy is log(total) - mean."""
    peak, _, total, mean = _moments(ranking, fields)
    score = log_least + maths.log(mass.as_float(total))
    score = jnp.where(is_eta, jnp.minimum(score, log_least / 2 + mean), score)
    gap = lax.optimization_barrier(jnp.minimum(score, 0) * fields.temperature)
    return jnp.where(ranking.logits < each(floor_within(peak, gap)), -jnp.inf, ranking.logits)


def _moments(ranking: BlockRanking, fields: RowFields) -> tuple[Array, Array, Array, Array]:
    """The peak's logit, every token's weight, their mass, and the mean score under them."""
    peak, _ = _extremes(ranking)
    scores = scores_of(ranking, Peak(peak, None), fields)
    weights = maths.exp(scores)
    unmasked = down_to(ranking.floor)
    total = ranking.mass(weights, unmasked)
    weighted = ranking.mass(jnp.where(scores > -64, -scores * weights, 0), unmasked)
    return peak, weights, total, -mass.as_float(weighted) / mass.as_float(total)


def _extremes(ranking: BlockRanking) -> tuple[Array, Array]:
    """The largest logit, and the least that is not masked."""
    logits = ranking.logits
    least = jnp.where(logits > -jnp.inf, logits, jnp.inf).min((1, 2))
    return lax.pmax(logits.max((1, 2)), AXIS), lax.pmin(least, AXIS)
