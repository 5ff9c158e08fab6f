"""Top-k, top-p, min-p and the draw.

Each filter keeps a prefix of one ranking, so together they are one cutoff. Their order matters
only for which tokens top-p measures its share of.
"""

import numpy as np

from samplepool.sampling.cpu.ranking import LOWEST_FINITE, Ranking
from samplepool.sampling.primitives import TINY_NUCLEUS, Array, Cutoff
from samplepool.sampling.results import NO_TOKEN
from samplepool.sampling.settings import EXACT_TOP_K
from samplepool.sampling.snapshot import Snapshot


class Filters:
    def __init__(self, ranking: Ranking, step: Snapshot) -> None:
        self._ranking, self._settings = ranking, step.settings
        self._vocab_size = step.batch.vocab_size
        self.sound = np.isfinite(ranking.peak.logit)
        self._random = self.sound & ~step.settings["greedy"]
        self._any_random = self._random.any()
        if not self._any_random:
            return

        counts = step.settings["top_k"] * self._random
        top_k, min_p = ranking.kth_largest(counts), self._min_p_floor()
        self._measured = np.where(step.settings["top_p_after_top_k"], top_k, LOWEST_FINITE)
        if min_p is not None:
            both = np.fmax(self._measured, min_p)
            self._measured = np.where(step.settings["top_p_after_min_p"], both, self._measured)
        self._cutoff = ranking.down_to(top_k if min_p is None else np.fmax(top_k, min_p))
        self._top_p_pending = self._random & (step.settings["top_p"] < 1)
        exact = step.rows_with(EXACT_TOP_K)
        if len(exact) and len(exact := exact[self._random[exact]]):
            self._narrow(exact, ranking.take(exact).exactly(counts[exact], top_k[exact]))

    def survivors(self, rows: Array) -> Cutoff:
        """The cutoff of these rows, in a number of exchanges that has a fixed bound."""
        ranking, peak = self._ranking, self._ranking.peak
        peak_alone = Cutoff(peak.logit, np.where(self.sound, peak.token_id, -1))
        if not self._any_random:
            return peak_alone.take(rows)
        if len(pending := rows[self._top_p_pending[rows]]):
            floor, share = self._measured[pending], self._settings["top_p"][pending]
            self._narrow(pending, ranking.take(pending).nucleus(floor, share, self._vocab_size))
            self._top_p_pending[pending] = False
        return ranking.where(self._random, self._cutoff, peak_alone).take(rows)

    def draw(self) -> Array:
        ranking = self._ranking
        token_ids = np.where(self.sound, ranking.peak.token_id, NO_TOKEN)
        if not self._any_random:
            return token_ids
        if ranking.shards.size > 1 and (tiny := self._settings["top_p"] < TINY_NUCLEUS).any():
            self.survivors(np.flatnonzero(tiny))
        winner = ranking.draw(self._cutoff, self._random)

        # The winner among more tokens than the nucleus also wins the nucleus if it lies inside,
        # and if not, it rules out all that ranks below it. So the nucleus's end is never needed.
        unsure, floor, target = self._top_p_pending, self._measured, None
        while unsure.any():
            above = Cutoff(winner[:, 2].astype(np.float32), winner[:, 1].astype(np.int32) - 1)
            total, mass_above = ranking.masses(floor, above, unsure)
            if target is None:
                target = ranking.share_of(total, self._settings["top_p"])
            unsure = unsure & (mass_above >= target)
            if unsure.any():
                winner = np.where(unsure[:, None], ranking.draw(above, unsure), winner)
                floor = winner[:, 2].astype(np.float32)
        return np.where(self._random, winner[:, 1].astype(np.int32), token_ids)

    def _min_p_floor(self) -> Array | None:
        peak = self._ranking.peak.logit
        if self._settings["log_min_p"].max() == -np.inf:
            return None
        gap = self._settings["log_min_p"] * self._settings["temperature"]
        least = peak + gap
        # Round up: at a tiny temperature one float32 step is a large step in probability.
        return np.where(least - peak < gap, np.nextafter(least, np.inf), least)

    def _narrow(self, rows: Array, cutoff: Cutoff) -> None:
        shorter = self._ranking.shorter(self._cutoff.take(rows), cutoff)
        self._cutoff = Cutoff(self._cutoff.logit.copy(), self._cutoff.last_id.copy())
        self._cutoff.logit[rows], self._cutoff.last_id[rows] = shorter
