"""Top-k, top-p, min-p and the draw, traced. Parameters are data, so one graph serves any mix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from samplepool.sampling import noise
from samplepool.sampling.primitives import Cutoff, Peak
from samplepool.sampling.xla import mass, maths
from samplepool.sampling.xla.fields import RowFields
from samplepool.sampling.xla.ranking import LOWEST, BlockRanking, down_to, each, either, shorter


def greedy(logits: Array, _: RowFields) -> Array:
    """[rows, 2]: the bits of the largest logit, which show if the row is broken, and the token."""
    peak, _tops = BlockRanking.of(logits).peak()
    return jnp.stack([maths.as_bits(peak.logit), peak.token_id], 1)


def draw(logits: Array, fields: RowFields) -> Array:
    """As `greedy`, for rows with any parameters."""
    whole = BlockRanking.of(logits)
    peak, tops = whole.peak()
    filters = TracedFilters.of(peak, fields)
    short = whole.shortlist(tops)
    # The shortlist is far cheaper to search, and is used if it serves every row of the tile.
    suffices = filters.stay_within(short).all()
    drawn = lax.cond(suffices, lambda: filters.draw(short), lambda: filters.draw(whole))
    peak_bits = maths.as_bits(peak.logit)
    return jnp.stack([peak_bits, jnp.where(filters.random, drawn, peak.token_id)], 1)


def survivors(logits: Array, fields: RowFields) -> Array:
    """[rows, 3]: the bits of the largest logit, and the cutoff of what is drawn from."""
    whole = BlockRanking.of(logits)
    peak, _ = whole.peak()
    filters = TracedFilters.of(peak, fields)
    peak_alone = Cutoff(peak.logit, peak.token_id)
    logit, last_id = either(filters.random, filters.cutoff(whole), peak_alone)
    return jnp.stack([maths.as_bits(peak.logit), maths.as_bits(logit), last_id], 1)


def scores_of(ranking: BlockRanking, peak: Peak, fields: RowFields) -> Array:
    return (ranking.logits - each(peak.logit)) / each(fields.temperature)


def floor_within(peak: Array, gap: Array) -> Array:
    """The least logit whose difference from `peak` is at least `gap`, which is negative or 0."""
    least = peak + gap
    # Round up: at a tiny temperature one float32 step is a large step in probability.
    return jnp.where(least - peak < gap, maths.next_up(least), least).clip(LOWEST, peak)


class TracedFilters(NamedTuple):
    """Each filter keeps a prefix of the ranking. Their order decides what top-p is a share of."""

    peak: Peak
    fields: RowFields
    random: Array
    has_top_p: Array
    min_p_floor: Array

    @classmethod
    def of(cls, peak: Peak, fields: RowFields) -> "TracedFilters":
        random = fields.live & ~fields.greedy & jnp.isfinite(peak.logit)
        floor = jnp.where(random, floor_within(peak.logit, fields.min_p_gap), LOWEST)
        return cls(
            peak=peak,
            fields=fields,
            random=random,
            has_top_p=random & (fields.top_p_rest > 0),
            min_p_floor=floor,
        )

    def stay_within(self, short: BlockRanking) -> Array:
        """Whether the tokens that `short` lacks can neither be drawn nor count towards top-p."""
        fields = self.fields
        no_top_p = ~self.has_top_p
        by_top_k = (fields.top_k > 0) & short.holds(fields.top_k)
        by_top_k &= no_top_p | fields.top_p_after_top_k
        by_min_p = (self.min_p_floor >= short.floor) & (no_top_p | fields.top_p_after_min_p)
        return ~self.random | (short.floor == LOWEST) | by_top_k | by_min_p

    def cutoff(self, ranking: BlockRanking) -> Cutoff:
        """The exact cutoff after all filters, which reports need and the draw does not."""
        kept, measured = self._before_top_p(ranking)
        weights, target = self._target(ranking, measured)
        highest = jnp.where(self.has_top_p, self.peak.logit, measured)
        nucleus = ranking.nucleus(weights, measured, highest, target)
        return either(self.has_top_p, shorter(kept, nucleus), kept)

    def draw(self, ranking: BlockRanking) -> Array:
        """The id of each row's token. A winner is held as the cutoff that ends on it."""
        kept, measured = self._before_top_p(ranking)
        perturbed = self._perturbed(ranking)

        def winner_of(cutoff: Cutoff) -> Cutoff:
            def among(part: BlockRanking, scores: Array) -> Array:
                return jnp.where(part.inside(cutoff), scores, -jnp.inf)

            tops = among(ranking, perturbed).max(2)
            logit, token_id = ranking.best(tops, lambda part: among(part, self._perturbed(part)))
            return Cutoff(logit, token_id)

        first = winner_of(kept)
        winner: Cutoff = lax.cond(
            self.has_top_p.any(),
            lambda: self._redraw(ranking, measured, first, winner_of),
            lambda: first,
        )
        return jnp.asarray(winner.last_id)

    def _redraw(
        self,
        ranking: BlockRanking,
        measured: Array,
        first: Cutoff,
        winner_of: Callable[[Cutoff], Cutoff],
    ) -> Cutoff:
        """Apply top-p without finding where the nucleus ends.

        A token's noise is the same in every draw. So a winner among more tokens than the nucleus
        also wins the nucleus if it lies inside. If it lies outside, so does all that ranks below
        it, and the next draw is among the tokens above it.
        """
        weights, target = self._target(ranking, measured)

        def above(winner: Cutoff) -> Cutoff:
            return Cutoff(winner.logit, winner.last_id - 1)

        def outside(winner: Cutoff) -> Array:
            return self.has_top_p & mass.reaches(ranking.mass(weights, above(winner)), target)

        def again(state: tuple[Cutoff, Array]) -> Any:
            winner, refused = state
            winner = either(refused, winner_of(above(winner)), winner)
            return winner, outside(winner)

        start = first, outside(first)
        last: Cutoff = lax.while_loop(lambda state: state[1].any(), again, start)[0]
        return last

    def _before_top_p(self, ranking: BlockRanking) -> tuple[Cutoff, Array]:
        """What top-k and min-p keep, and the floor of the tokens that top-p measures."""
        fields = self.fields
        counts = jnp.where(self.random, fields.top_k, 0)
        top_k = ranking.top(self.peak, counts)
        kept = ranking.exactly(top_k, jnp.where(fields.exact_top_k, counts, 0))
        measured = jnp.maximum(
            jnp.where(fields.top_p_after_top_k, top_k, LOWEST),
            jnp.where(fields.top_p_after_min_p, self.min_p_floor, LOWEST),
        )
        return shorter(kept, down_to(self.min_p_floor)), measured

    def _target(self, ranking: BlockRanking, measured: Array) -> tuple[Array, Array]:
        """Every token's weight, and the mass that the nucleus has to reach."""
        weights = maths.exp(scores_of(ranking, self.peak, self.fields))
        total = ranking.mass(weights, down_to(measured))
        return weights, mass.share_of(total, self.fields.top_p, self.fields.top_p_rest)

    def _perturbed(self, ranking: BlockRanking) -> Array:
        """Every token's score plus its Gumbel noise."""
        key = each(self.fields.key_left), each(self.fields.key_right)
        bits = noise.token_bits(key, ranking.ids.astype(jnp.uint32))
        return scores_of(ranking, self.peak, self.fields) + maths.gumbel(bits)
