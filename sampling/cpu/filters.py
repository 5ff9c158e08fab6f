"""Top-k, top-p, min-p and the draw.

Each filter keeps a prefix of one ranking, so together they are one cutoff. Their order matters
only for which tokens top-p takes its share of.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.ranking import LOWEST_FINITE, Ranking
from samplepool.sampling.primitives import TINY_NUCLEUS, Array, Cutoff
from samplepool.sampling.results import NO_TOKEN
from samplepool.sampling.settings import EXACT_TOP_K

# Columns of the result of `Ranking.draw`.
_ID = 1
_LOGIT = 2


def floor_within(peak: Array, gap: Array) -> Array:
    """The least logit whose difference from `peak` is at least `gap`, which is negative or 0."""
    least = peak + gap
    # Round up: at a tiny temperature one float32 step is a large step in probability.
    return np.where(least - peak < gap, np.nextafter(least, np.inf), least)


class Filters:
    """One step's cutoffs. Top-k and min-p are applied at once, and top-p only when it is needed.

    `valid` is set for the rows that are not broken and have a token left.
    """

    def __init__(self, ranking: Ranking, settings: NDArray[Any], vocab_size: int) -> None:
        self._ranking = ranking
        self._settings = settings
        self._vocab_size = vocab_size
        self.valid = np.isfinite(ranking.peak.logit)
        self._random = self.valid & ~settings["greedy"]
        self._any_random = self._random.any()
        # The mass of each row's survivors if `survivors` has come by it, and otherwise 0.
        self.known_mass = np.zeros(len(ranking), np.int64)
        if not self._any_random:
            return

        counts = np.where(self._random, settings["top_k"], 0)
        top_k = ranking.kth_largest(counts)
        min_p = self._min_p_floor()
        # Top-p takes its share of the logits of at least this floor.
        self._top_p_floor = np.where(settings["top_p_after_top_k"], top_k, LOWEST_FINITE)
        if min_p is not None:
            both = np.fmax(self._top_p_floor, min_p)
            self._top_p_floor = np.where(settings["top_p_after_min_p"], both, self._top_p_floor)
        self._cutoff = ranking.down_to(top_k if min_p is None else np.fmax(top_k, min_p))
        self._top_p_pending = self._random & (settings["top_p"] < 1)
        if len(exact := (self._random & (settings["needs"] & EXACT_TOP_K > 0)).nonzero()[0]):
            self._narrow(exact, ranking.take(exact).exactly(counts[exact], top_k[exact]))

    def survivors(self, rows: Array) -> Cutoff:
        """The cutoff of these rows after all filters. It takes a bounded number of exchanges."""
        ranking = self._ranking
        peak = ranking.peak
        peak_alone = Cutoff(peak.logit, np.where(self.valid, peak.token_id, -1))
        if not self._any_random:
            return peak_alone.take(rows)
        pending = rows[self._top_p_pending[rows]]
        if len(pending):
            floor = self._top_p_floor[pending]
            share = self._settings["top_p"][pending]
            nucleus, mass = ranking.take(pending).nucleus(floor, share, self._vocab_size)
            self._narrow(pending, nucleus)
            kept = self._cutoff.take(pending)
            is_nucleus = (kept.logit == nucleus.logit) & (kept.last_id == nucleus.last_id)
            self.known_mass[pending] = np.where(is_nucleus, mass, 0)
            self._top_p_pending[pending] = False
        return ranking.where(self._random, self._cutoff, peak_alone).take(rows)

    def draw(self, forced: Array | None) -> Array:
        """Each row's token: the peak if it is greedy, and NO_TOKEN if it is not valid.

        A valid row that has a `forced` token gets that, and takes no part in the draw.
        """
        ranking = self._ranking
        token_ids = np.where(self.valid, ranking.peak.token_id, NO_TOKEN)
        drawing = self._random
        if forced is not None:
            is_forced = self.valid & (forced != NO_TOKEN)
            token_ids = np.where(is_forced, forced, token_ids)
            drawing = drawing & ~is_forced
        if not drawing.any():
            return token_ids
        if ranking.shards.size > 1:
            tiny = drawing & (self._settings["top_p"] < TINY_NUCLEUS)
            if tiny.any():
                self.survivors(np.flatnonzero(tiny))
        winner = self._redraw_until_in_nucleus(ranking.draw(self._cutoff, drawing), drawing)
        return np.where(drawing, winner[:, _ID].astype(np.int32), token_ids)

    def _redraw_until_in_nucleus(self, winner: Array, drawing: Array) -> Array:
        """Apply top-p without finding where the nucleus ends.

        A token's noise is the same in every draw. So a winner among more tokens than the nucleus
        also wins the nucleus if it lies inside. If it lies outside, so does all that ranks below
        it, and the next draw is among the tokens above it.
        """
        ranking = self._ranking
        unsure = self._top_p_pending & drawing
        floor = self._top_p_floor
        target = None
        while unsure.any():
            logit = winner[:, _LOGIT].astype(np.float32)
            above = Cutoff(logit, winner[:, _ID].astype(np.int32) - 1)
            if target is None and ranking.shards.size == 1:
                # With a floor the exact sums read little anyway.
                whole = unsure & (floor == LOWEST_FINITE)
                if whole.any():
                    share = self._settings["top_p"]
                    unsure = unsure & ~ranking.rows.surely_inside(ranking.peak, share, above, whole)
                    if not unsure.any():
                        break
            total, mass_above = ranking.masses(floor, above, unsure)
            if target is None:
                target = ranking.share_of(total, self._settings["top_p"])
            unsure = unsure & (mass_above >= target)
            if unsure.any():
                winner = np.where(unsure[:, None], ranking.draw(above, unsure), winner)
                # The total is known by now, so the next pass can skip all below the winner.
                floor = winner[:, _LOGIT].astype(np.float32)
        return winner

    def _min_p_floor(self) -> Array | None:
        """The least logit that min-p keeps, or None if no row has a min-p."""
        if self._settings["log_min_p"].max() == -np.inf:
            return None
        gap = self._settings["log_min_p"] * self._settings["temperature"]
        return floor_within(self._ranking.peak.logit, gap)

    def _narrow(self, rows: Array, cutoff: Cutoff) -> None:
        """Keep no more of these rows than `cutoff` does."""
        shorter = self._ranking.shorter(self._cutoff.take(rows), cutoff)
        self._cutoff = Cutoff(self._cutoff.logit.copy(), self._cutoff.last_id.copy())
        self._cutoff.logit[rows], self._cutoff.last_id[rows] = shorter
