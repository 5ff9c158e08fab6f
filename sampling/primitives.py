"""The types, constants and terms that the samplers of all devices share.

slice    The consecutive token ids whose logits one shard holds.
ranking  A row's tokens by falling logit, with the lower id first on a tie.
peak     The first token of the ranking.
cutoff   A prefix of the ranking. Top-k, top-p and min-p each keep one.
nucleus  The prefix that top-p keeps.
band     The tokens whose logit is within a radius of a center. Typical-p keeps one.
adaptive Said of top-n-sigma, typical-p, epsilon and eta, whose thresholds follow a statistic of
         the row.
score    (logit - the peak's logit) / temperature, which is at most 0.
mass     exp(score) * UNIT_MASS as an integer. Sums of integers have no order, so they do
         not depend on how the vocabulary is split.
broken   Said of a row whose logits hold NaN or +inf.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = Any  # An array of the device's own kind, with one entry for each row unless noted.

Bitmask = NDArray[np.uint8]  # A set bit allows a token. Id 0 is the lowest bit of the first byte.

ANY_ID = 2**24 - 1  # Above every token id. As a cutoff's `last_id` it keeps all ties.
UNIT_MASS = 2.0**40  # The peak's mass.
# For top-n-sigma, gaps to the peak are rounded to steps of which the largest has up to 2**20.
SPREAD_BITS = 20
# A sampler can apply top-p by drawing again until the winner lies inside the nucleus. Below this
# top-p that takes more work than finding where the nucleus ends.
TINY_NUCLEUS = 0.05


class Peak(NamedTuple):
    """A row's largest logit over all slices, and the lowest id that has it."""

    logit: Array
    token_id: Array


class Cutoff(NamedTuple):
    """A prefix of the ranking: larger logits than `logit`, and equal ones up to id `last_id`."""

    logit: Array
    last_id: Array

    def take(self, rows: Array) -> "Cutoff":
        return Cutoff(self.logit[rows], self.last_id[rows])

    def keeps(self, logit: Array, token_id: Array) -> Array:
        """Whether it keeps these tokens, one for each row."""
        return (logit > self.logit) | ((logit == self.logit) & (token_id <= self.last_id))


class Collective(Protocol):
    """How the shards that split a vocabulary exchange arrays.

    Shards are numbered in the order of their slices. All of them make the same calls in the same
    order, and a call returns when all have made it.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, array: Array) -> Array:
        """Every shard's `array`, along a new first axis."""

    def broadcast(self, array: Array) -> Array:
        """The first shard's `array`. The others pass one of the same shape."""


class Unsplit:
    """The collective of a sampler whose one slice is the whole vocabulary."""

    rank = 0
    size = 1

    def all_gather(self, array: Array) -> Array:
        return array[None]

    def broadcast(self, array: Array) -> Array:
        return array
