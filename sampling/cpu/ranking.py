"""Questions about whole rows of logits, answered by shards that each hold a slice.

Tokens rank by logit, then by lower id. Every answer is exact, and the same on every shard.
"""

from typing import Self

import numpy as np

from samplepool._integers import ceil_div
from samplepool.sampling.cpu.protocols import SliceRows
from samplepool.sampling.cpu.selection import select
from samplepool.sampling.primitives import ANY_ID, UNIT_MASS, Array, Collective, Cutoff, Peak

LOWEST_FINITE = np.finfo(np.float32).min
# For a small k, shards find the k-th largest logit by exchanging their own k largest, up to this
# many in all. Beyond that radix selection sends less.
_GATHERED_LOGITS = 512
_GATHERED_ALONE = 1024  # The limit for a single shard, which sends nothing.


class Ranking:
    """Some rows' rankings over all slices. Every shard has to make the same calls on it."""

    def __init__(self, rows: SliceRows, shards: Collective, peak: Peak) -> None:
        self.rows = rows
        self.shards = shards
        self.peak = peak

    @classmethod
    def of(cls, rows: SliceRows, shards: Collective) -> Self:
        """Exchange the slices' peaks to find the rows'."""
        logit, token_id = _best(shards, rows.peaks).T
        peak = Peak(logit.astype(np.float32), token_id.astype(np.int32))
        return cls(rows, shards, peak)

    def __len__(self) -> int:
        return len(self.peak.logit)

    def take(self, rows: Array) -> "Ranking":
        """Only these `rows`, which ascend, so that the others cost no time and no bytes."""
        if len(rows) == len(self):
            return self
        peak = Peak(self.peak.logit[rows], self.peak.token_id[rows])
        return Ranking(self.rows.take(rows), self.shards, peak)

    def unmasked(self) -> Array:
        """A floor that only masked tokens fall below."""
        return np.full(len(self), LOWEST_FINITE)

    def down_to(self, floor: Array) -> Cutoff:
        """The cutoff that keeps every logit of at least `floor`."""
        return Cutoff(floor, np.full(len(floor), ANY_ID, np.int32))

    def shorter(self, one: Cutoff, other: Cutoff) -> Cutoff:
        sooner = (one.logit == other.logit) & (one.last_id < other.last_id)
        return self.where((one.logit > other.logit) | sooner, one, other)

    def where(self, rows: Array, chosen: Cutoff, other: Cutoff) -> Cutoff:
        return Cutoff(
            np.where(rows, chosen.logit, other.logit), np.where(rows, chosen.last_id, other.last_id)
        )

    def draw(self, cutoff: Cutoff, active: Array) -> Array:
        """[rows, 3]: the score plus noise, the id and the logit of the winner inside `cutoff`."""
        return _best(self.shards, self.rows.draw(self.peak, cutoff, active))

    def masses(self, floor: Array, inner: Cutoff, active: Array | None = None) -> Array:
        """The mass of the logits of at least `floor`, and its part inside `inner`."""
        active = np.ones(len(self), bool) if active is None else active
        return self.shards.all_gather(self.rows.masses(self.peak, floor, inner, active)).sum(0).T

    def count(self, cutoff: Cutoff) -> Array:
        """How many tokens lie inside `cutoff`."""
        return self.shards.all_gather(self.rows.count(cutoff).sum(1, np.int32)).sum(0)

    def logits_of(self, token_ids: Array) -> Array:
        return self.shards.all_gather(self.rows.logits_of(token_ids)).max(0)

    def members(self, cutoff: Cutoff, most: int) -> Array:
        """[rows, most]: the ids inside the cutoff, ascending and padded with ANY_ID."""
        found = self.shards.all_gather(self.rows.members(cutoff, most))
        return found[0] if len(found) == 1 else np.sort(np.hstack(found))[:, :most]

    def kth_largest(self, counts: Array) -> Array:
        """The `counts`-th largest logit of each row.

        Where the count is 0, or more than the row has unmasked tokens, it is LOWEST_FINITE.
        """
        floor = self.unmasked()
        gathered = _GATHERED_LOGITS // self.shards.size if self.shards.size > 1 else _GATHERED_ALONE
        most = int(counts.max(initial=0))
        if most > gathered:
            large = np.flatnonzero(counts > gathered)
            part = self.take(large)
            kth, _ = select(
                part.rows, self.shards, part.peak, floor[large], counts[large], by_mass=False
            )
            floor[large] = np.fmax(kth, LOWEST_FINITE)
            counts = np.where(counts <= gathered, counts, 0)
            most = int(counts.max())
        if most:
            best = np.concatenate(self.shards.all_gather(self.rows.largest(counts, most)), 1)
            kth = np.sort(best)[np.arange(len(counts)), -counts]
            floor = np.where(counts > 0, np.maximum(kth, floor), floor)
        return floor

    def exactly(self, counts: Array, kth_largest: Array) -> Cutoff:
        """The cutoff that keeps exactly `counts` tokens, and so may end among equal logits."""
        above, equal = self._ties(kth_largest)
        return self._among_ties(kth_largest, equal, counts - above)

    def share_of(self, total: Array, share: Array) -> Array:
        """`share` of the mass `total`, rounded up to an integer."""
        return np.minimum(np.ceil(total * share).astype(total.dtype), total)

    def nucleus(self, floor: Array, share: Array, vocab_size: int) -> tuple[Cutoff, Array]:
        """The shortest prefix that has this share of the mass of the logits of at least `floor`.

        Also returns the prefix's mass, or 0 where finding that would take another pass.
        """
        if self.shards.size == 1:
            return self.rows.nucleus(self.peak, floor, share)
        return self._nucleus_of_slices(floor, share, vocab_size), np.zeros(len(self), np.int64)

    def _nucleus_of_slices(self, floor: Array, share: Array, vocab_size: int) -> Cutoff:
        total, _ = self.masses(floor, self.down_to(np.full_like(floor, np.inf)))
        target = self.share_of(total, share)
        # Even a whole vocabulary of tokens this light has less mass than top-p leaves out. So they
        # all lie outside the nucleus, and the search can skip them.
        light = (total - target) / (4 * vocab_size * UNIT_MASS)
        bound = (self.peak.logit + self.rows.temperatures * np.log(light)).astype(np.float32)
        floor = np.fmax(floor, np.nextafter(bound, -np.inf))

        logit, missing = select(self.rows, self.shards, self.peak, floor, target, by_mass=True)
        _, equal = self._ties(logit)
        ties = equal.sum(0)
        if not (ties > 1).any():
            return self.down_to(logit)
        above_ties = Cutoff(logit, np.full_like(equal[0], -1))
        with_ties, without_ties = self.masses(logit, above_ties, ties > 1)
        mass_of_one = np.where(ties > 1, (with_ties - without_ties) // ties, missing)
        return self._among_ties(logit, equal, ceil_div(missing, mass_of_one))

    def _ties(self, logit: Array) -> tuple[Array, Array]:
        """How many logits are larger, and for each shard how many are equal."""
        counts = self.shards.all_gather(self.rows.count(self.down_to(logit)))
        return counts[:, :, 0].sum(0), counts[:, :, 1]

    def _among_ties(self, logit: Array, equal: Array, wanted: Array) -> Cutoff:
        """The cutoff that keeps the `wanted` lowest ids among the ties at `logit`.

        `equal` is [shards, rows]: how many of those ties each shard has.
        """
        cut = wanted < equal.sum(0)
        if not cut.any():
            return self.down_to(logit)
        own_number = np.where(cut, wanted - equal[: self.shards.rank].sum(0), 0)
        last_id = self.shards.all_gather(self.rows.nth_equal(logit, own_number)).max(0)
        return Cutoff(logit, np.where(cut, last_id, ANY_ID))


def _best(shards: Collective, candidates: Array) -> Array:
    """Of each shard's (value, id, ...), the one with the largest value, then the lowest id."""
    best, *others = shards.all_gather(candidates)
    for other in others:
        tied = (other[:, 0] == best[:, 0]) & (other[:, 1] < best[:, 1])
        best = np.where(((other[:, 0] > best[:, 0]) | tied)[:, None], other, best)
    return best
