"""Questions about whole rows, traced on one device's slice. Every device gets the same answer.

Tokens rank by logit, then by lower id. Prefixes of that order are found by bisection, not sorting.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samplepool._integers import ceil_div
from samplepool.sampling.primitives import ANY_ID, Cutoff, Peak
from samplepool.sampling.xla import mass
from samplepool.sampling.xla.maths import as_bits, as_floats, float_of, key_of, next_up
from samplepool.sampling.xla.padded import AXIS, BLOCK

LOWEST = np.finfo(np.float32).min
SHORTLIST_BLOCKS = 64


def each(column: Array) -> Array:
    """[rows] as [rows, 1, 1], to broadcast over each row's tokens."""
    return column[:, None, None]


def down_to(floor: Array) -> Cutoff:
    return Cutoff(floor, jnp.full(floor.shape, ANY_ID, jnp.int32))


def either(rows: Array, chosen: Cutoff, other: Cutoff) -> Cutoff:
    """`chosen` for the rows that are set, and `other` for the rest."""
    return Cutoff(
        jnp.where(rows, chosen.logit, other.logit), jnp.where(rows, chosen.last_id, other.last_id)
    )


def shorter(one: Cutoff, other: Cutoff) -> Cutoff:
    sooner = (one.logit == other.logit) & (one.last_id < other.last_id)
    return either((one.logit > other.logit) | sooner, one, other)


class BlockRanking(NamedTuple):
    """Blocks of 128 consecutive ids, ascending. They hold every logit of at least `floor`."""

    logits: Array  # [rows, blocks, 128]
    first_ids: Array  # [rows, blocks]
    floor: Array

    @classmethod
    def of(cls, logits: Array) -> "BlockRanking":
        rows, width = logits.shape
        first_ids = lax.axis_index(AXIS) * width + jnp.arange(0, width, BLOCK, jnp.int32)
        first_ids = jnp.broadcast_to(first_ids, (rows, width // BLOCK))
        return cls(logits.reshape(rows, -1, BLOCK), first_ids, jnp.full(rows, LOWEST))

    @property
    def ids(self) -> Array:
        return self.first_ids[:, :, None] + jnp.arange(BLOCK, dtype=jnp.int32)

    def inside(self, cutoff: Cutoff) -> Array:
        least = each(cutoff.logit)
        return (self.logits > least) | ((self.logits == least) & (self.ids <= each(cutoff.last_id)))

    def tally(self, chosen: Array) -> Array:
        """How many tokens are `chosen` in each row, over all devices."""
        counts: Array = lax.psum(chosen.sum(2, jnp.int32).sum(1), AXIS)
        return counts

    def mass(self, weights: Array, cutoff: Cutoff) -> Array:
        digits: Array = lax.psum(mass.total(jnp.where(self.inside(cutoff), weights, 0)), AXIS)
        return digits

    def peak(self) -> tuple[Peak, Array]:
        """The peak, whose logit is +inf in a broken row, and each block's largest logit."""
        scores = jnp.where(self.logits < jnp.inf, self.logits, jnp.inf)
        tops = scores.max(2)
        logit, token_id = self.best(tops, lambda block: block.logits)
        unbroken = lax.pmax(tops.max(1), AXIS) < jnp.inf
        return Peak(jnp.where(unbroken, logit, jnp.inf), token_id), tops

    def best(
        self, tops: Array, scores_of: Callable[["BlockRanking"], Array]
    ) -> tuple[Array, Array]:
        """The logit and id of the first token with the top score, over all devices.

        `tops` has each block's top score, so `scores_of` is needed for one block of each row only.
        """
        top = tops.max(1)
        block = self.blocks(_first(tops == top[:, None])[:, None])
        scores = scores_of(block)[:, 0]
        lane = _first(scores == scores.max(1, keepdims=True))
        logit = jnp.take_along_axis(block.logits[:, 0], lane[:, None], 1, mode="clip")[:, 0]
        own = jnp.stack([as_bits(top), as_bits(logit), block.first_ids[:, 0] + lane], 1)
        found = lax.all_gather(own, AXIS, axis=1)  # [rows, devices, 3]
        top = as_floats(found[:, :, 0])
        device = _first(top == top.max(1, keepdims=True))
        winner = jnp.take_along_axis(found, each(device), 1, mode="clip")[:, 0]
        return as_floats(winner[:, 1]), winner[:, 2]

    def blocks(self, numbers: Array) -> "BlockRanking":
        logits = jnp.take_along_axis(self.logits, numbers[:, :, None], 1, mode="clip")
        first_ids = jnp.take_along_axis(self.first_ids, numbers, 1, mode="clip")
        return BlockRanking(logits, first_ids, self.floor)

    def shortlist(self, tops: Array) -> "BlockRanking":
        """Each device's blocks with the largest `tops`. A small top-k needs no others."""
        room = min(SHORTLIST_BLOCKS, ceil_div(tops.shape[1], 4))

        def overflows(key: Array) -> tuple[Array, Array]:
            count = (tops >= float_of(key)[:, None]).sum(1, jnp.int32)
            return count > room, count == room

        # The search ends on a key that fills the room exactly, or on the last that overfills it.
        highest = jnp.maximum(tops.max(1), LOWEST)
        key = _last(key_of(jnp.full_like(highest, LOWEST)), key_of(highest), overflows)
        floor = jnp.where(overflows(key)[0], next_up(float_of(key)), float_of(key))
        taken = jnp.cumsum(tops >= floor[:, None], 1, jnp.int32)
        places = jnp.arange(room, dtype=jnp.int32)
        short = self.blocks((taken[:, None, :] <= places[:, None]).sum(2, jnp.int32))
        logits = jnp.where((places < taken[:, -1:])[:, :, None], short.logits, -jnp.inf)
        return BlockRanking(logits, short.first_ids, lax.pmax(floor, AXIS))

    def holds(self, counts: Array) -> Array:
        """Whether these blocks are sure to have the `counts` best tokens, and their ties."""
        return (self.floor == LOWEST) | (self.tally(self.logits >= each(self.floor)) >= counts)

    def top(self, peak: Peak, counts: Array) -> Array:
        """A floor that keeps the `counts` best tokens and their ties, or all for a count of 0."""

        def enough(key: Array) -> tuple[Array, Array]:
            count = self.tally(self.logits >= each(float_of(key)))
            return count >= counts, count == counts

        highest = jnp.where(counts > 0, peak.logit, self.floor)
        return float_of(_last(key_of(self.floor), key_of(highest), enough))

    def exactly(self, floor: Array, counts: Array) -> Cutoff:
        """A cutoff that keeps exactly `counts` tokens, from the floor that `top` found for them.

        Where the count is 0, it keeps all down to the floor.
        """

        def enough(cutoff: Cutoff) -> tuple[Array, Array]:
            count = self.tally(self.inside(cutoff))
            return count >= counts, count == counts

        too_many = (counts > 0) & (self.tally(self.logits >= each(floor)) > counts)
        return self._among_ties(floor, too_many, enough)

    def nucleus(self, weights: Array, floor: Array, highest: Array, target: Array) -> Cutoff:
        """The shortest prefix with the `target` mass. It ends between `floor` and `highest`."""
        logit = self.reaching(weights, floor, highest, target)
        is_tied = self.tally(self.logits == each(logit)) > 1
        return self._among_ties(logit, is_tied, lambda end: self._has_mass(weights, end, target))

    def reaching(self, weights: Array, floor: Array, highest: Array, target: Array) -> Array:
        """The last logit of the `nucleus`."""

        def enough(key: Array) -> tuple[Array, Array]:
            return self._has_mass(weights, down_to(float_of(key)), target)

        return float_of(_last(key_of(floor), key_of(highest), enough))

    def _has_mass(self, weights: Array, cutoff: Cutoff, target: Array) -> tuple[Array, Array]:
        """A test for `_last`, which never ends a search early."""
        return mass.reaches(self.mass(weights, cutoff), target), jnp.zeros(len(weights), bool)

    def _among_ties(
        self, logit: Array, rows: Array, enough: Callable[[Cutoff], tuple[Array, Array]]
    ) -> Cutoff:
        """For `rows`, the lowest last id among the ties at `logit` that is `enough`.

        `_last` finds a largest integer, so it searches the negated ids. Other rows keep all ties.
        """
        lowest = jnp.full(rows.shape, -ANY_ID, jnp.int32)
        negated = _last(lowest, jnp.where(rows, 0, lowest), lambda id_: enough(Cutoff(logit, -id_)))
        return Cutoff(logit, -negated)


def _first(chosen: Array) -> Array:
    """The first column that is set in each row, or the last column if none is."""
    size = chosen.shape[1]
    return jnp.where(chosen, jnp.arange(size, dtype=jnp.int32), size - 1).min(1)


def _last(low: Array, high: Array, test: Callable[[Array], tuple[Array, Array]]) -> Array:
    """The last integer up to `high` that passes, else `low`. It takes 32 rounds at most.

    `test` also says whether an integer is as good as the last, which ends that row's search.
    """

    def halve(bounds: tuple[Array, Array]) -> Any:
        low, high = bounds
        middle = (low | high) - ((low ^ high) >> 1)  # Rounded up, with no overflow.
        passes, final = test(middle)
        low = jnp.where((low < high) & (passes | final), middle, low)
        return low, jnp.where(final, low, jnp.where(passes, high, jnp.maximum(middle - 1, low)))

    found: Array = lax.while_loop(lambda ends: (ends[0] < ends[1]).any(), halve, (low, high))[0]
    return found
