"""The sampling logic, written once for every device and every split of the vocabulary.

Top-k, top-p and min-p each keep a prefix of one ranking, so together they are one cutoff. Shards
exchange a few numbers a row, and every shard reaches the same token.
"""

import numpy as np

from samplepool.sampling.primitives import ANY_ID, Array, Collective, Cutoff, Peak, Primitives
from samplepool.sampling.sampler import NO_TOKEN
from samplepool.sampling.selection import select

LOWEST_FINITE = np.finfo(np.float32).min
# Up to this k, shards exchange their k best logits. Beyond it radix selection sends less.
GATHERED_TOP_K = 1024


class Pipeline:
    """One step. `settings` has the columns of batch.SETTINGS."""

    def __init__(self, device: Primitives, shards: Collective, settings: Array) -> None:
        self._device = device
        self._shards = shards
        self._settings = settings
        self._xp = xp = device.xp
        logit, token_id = self._best(device.scan()).T
        self.peak = Peak(logit.astype(xp.float32), token_id.astype(xp.int32))
        self._sound = xp.isfinite(logit)
        self._random = self._sound & ~settings["greedy"]

    def tokens(self) -> Array:
        xp = self._xp
        token_ids = xp.where(self._sound, self.peak.token_id, NO_TOKEN)
        if not self._random.any():
            return token_ids
        floor = self._top_k_floor()
        winner = self._draw(self._with_min_p(floor), self._random)

        # The winner among more tokens than the nucleus also wins the nucleus if it lies inside,
        # and if not, it rules out all that ranks below it. So the cutoff is never needed.
        unsure = self._random & (self._settings["top_p"] < 1)
        target = None
        while unsure.any():
            above = Cutoff(winner[:, 2].astype(xp.float32), winner[:, 1].astype(xp.int32) - 1)
            total, mass_above = self._masses(floor, above, unsure)
            target = self._nucleus_mass(total) if target is None else target
            unsure = unsure & (mass_above >= target)
            if unsure.any():
                winner = xp.where(unsure[:, None], self._draw(above, unsure), winner)
                floor = winner[:, 2].astype(xp.float32)
        return xp.where(self._random, winner[:, 1].astype(xp.int32), token_ids)

    def cutoff(self) -> Cutoff:
        """The survivors, found in a number of exchanges that does not depend on the logits."""
        xp = self._xp
        floor = self._top_k_floor()
        cutoff = self._with_min_p(floor)
        active = self._random & (self._settings["top_p"] < 1)
        if active.any():
            target = self._nucleus_mass(self._masses(floor, cutoff, active)[0])
            nucleus = select(self._device, self._shards, self.peak, floor, target, active, True)
            cutoff = self._where(active & (nucleus.logit >= cutoff.logit), nucleus, cutoff)
        peak_alone = Cutoff(self.peak.logit, xp.where(self._sound, self.peak.token_id, -1))
        return self._where(self._random, cutoff, peak_alone)

    def probabilities(self) -> Array:
        """This slice's part of the distribution."""
        xp = self._xp
        weights = self._device.weights(self.peak, self.cutoff())
        total = self._shards.all_gather(weights.sum(1)).sum(0)
        return (weights / xp.where(self._sound, total, 1)[:, None]).astype(xp.float32)

    def _top_k_floor(self) -> Array:
        """The least logit that survives top-k. It is finite, so masked tokens fall below it."""
        xp = self._xp
        top_k = self._settings["top_k"] * self._random
        floor = xp.full(len(top_k), LOWEST_FINITE)
        most = int(top_k.max(initial=0))
        if most > GATHERED_TOP_K:
            large = top_k > GATHERED_TOP_K
            everything = xp.full_like(floor, -xp.inf)
            kth = select(self._device, self._shards, self.peak, everything, top_k, large, False)
            floor = xp.where(large, xp.maximum(kth.logit, floor), floor)
            top_k = top_k * ~large
            most = int(top_k.max())
        if most:
            best = xp.concatenate(self._shards.all_gather(self._device.largest(top_k, most)), 1)
            kth_logit = xp.sort(best)[xp.arange(len(top_k)), -top_k]
            floor = xp.where(top_k > 0, xp.maximum(kth_logit, floor), floor)
        return floor

    def _with_min_p(self, floor: Array) -> Cutoff:
        xp = self._xp
        if self._settings["log_min_p"].max(initial=-xp.inf) > -xp.inf:
            gap = self._settings["log_min_p"] * self._settings["temperature"]
            least = self.peak.logit + gap
            # Round up: at a tiny temperature one float32 step is a large step in probability.
            least = xp.where(least - self.peak.logit < gap, xp.nextafter(least, xp.inf), least)
            floor = xp.fmax(floor, least)
        return Cutoff(floor, xp.full(len(floor), ANY_ID, xp.int32))

    def _nucleus_mass(self, total: Array) -> Array:
        return self._xp.ceil(total * self._settings["top_p"]).astype(total.dtype)

    def _masses(self, floor: Array, inner: Cutoff, active: Array) -> Array:
        masses = self._device.masses(self.peak, floor, inner, active)
        return self._shards.all_gather(masses).sum(0).T

    def _draw(self, cutoff: Cutoff, active: Array) -> Array:
        return self._best(self._device.draw(self.peak, cutoff, active))

    def _best(self, candidates: Array) -> Array:
        """Of each shard's (value, id, ...), the one with the largest value, then the lowest id."""
        best, *others = self._shards.all_gather(candidates)
        for other in others:
            tied = (other[:, 0] == best[:, 0]) & (other[:, 1] < best[:, 1])
            best = self._xp.where(((other[:, 0] > best[:, 0]) | tied)[:, None], other, best)
        return best

    def _where(self, rows: Array, chosen: Cutoff, other: Cutoff) -> Cutoff:
        return Cutoff(*(self._xp.where(rows, a, b) for a, b in zip(chosen, other, strict=True)))
