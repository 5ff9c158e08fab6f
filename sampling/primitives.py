"""What a device and its collective supply to the shared sampling logic in pipeline.py."""

from types import ModuleType
from typing import Any, NamedTuple, Protocol

Array = Any  # An array of the device's own kind, with one entry for each row unless noted.

ANY_ID = 2**24 - 1
DIGIT_BITS = 8
VALUE_DIGITS = 4
ID_DIGITS = 3


class Peak(NamedTuple):
    """A row's largest logit over all slices, and the lowest id that has it."""

    logit: Array
    token_id: Array


class Cutoff(NamedTuple):
    """A prefix of the ranking: larger logits than `logit`, and equal ones up to id `last_id`."""

    logit: Array
    last_id: Array


class Collective(Protocol):
    def all_gather(self, array: Array) -> Array:
        """Every shard's `array` along a new first axis, in the order of their slices."""


class Unsplit:
    """The collective of a sampler whose one slice is the whole vocabulary."""

    def all_gather(self, array: Array) -> Array:
        return array[None]


class Primitives(Protocol):
    """One step's kernels over one slice of the vocabulary. Ids are always the global ones.

    Rows outside `active` may hold anything in a result. A token's mass is exp(score) in fixed
    point, so that no sum of masses depends on how the vocabulary is split.
    """

    @property
    def xp(self) -> ModuleType:
        """The array namespace: NumPy, or one that works like it."""

    def scan(self) -> Array:
        """Penalize and mask. [rows, 2]: the top logit (+inf in a broken row) and its lowest id."""

    def largest(self, counts: Array, most: int) -> Array:
        """[rows, most]: each row's `counts` largest logits in any order, padded with -inf."""

    def draw(self, peak: Peak, cutoff: Cutoff, active: Array) -> Array:
        """[rows, 3]: perturbed score, id and logit of the best of the peak and the tokens kept."""

    def masses(self, peak: Peak, floor: Array, inner: Cutoff, active: Array) -> Array:
        """[rows, 2]: the mass of the logits of at least `floor`, and its part inside `inner`."""

    def histogram(
        self, peak: Peak, floor: Array, digits: Array, active: Array, by_mass: bool
    ) -> Array:
        """[rows, 256]: count or mass by the next digit of the rank key; see selection.py.

        It covers the logits of at least `floor` whose key starts with `digits` [rows, known].
        """

    def weights(self, peak: Peak, cutoff: Cutoff) -> Array:
        """[rows, slice]: exp(score) for the tokens kept, else 0."""
