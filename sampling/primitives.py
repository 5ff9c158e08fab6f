"""What a device and its collective supply to the shared sampling logic in pipeline.py."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple, Protocol, Self

from samplepool.sampling.vocabulary import Bitmask

Array = Any  # An array of the device's own kind, with one entry for each row unless noted.

ANY_ID = 2**24 - 1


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


class Collective(Protocol):
    """Shards are numbered in the order of their slices, and all make the same calls."""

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

    rank, size = 0, 1

    def all_gather(self, array: Array) -> Array:
        return array[None]

    def broadcast(self, array: Array) -> Array:
        return array


class Rows(Protocol):
    """Kernels over some rows of one slice of the vocabulary. Ids are always the global ones.

    Rows outside `active` may hold anything in a result. A token's mass is exp(score) * 2**40 as an
    integer, so that no sum of masses depends on how the vocabulary is split.
    """

    @property
    def xp(self) -> ModuleType:
        """The array namespace: NumPy, or one that works like it."""

    @property
    def temperatures(self) -> Array: ...

    @property
    def peaks(self) -> Array:
        """[rows, 2]: the top logit (+inf in a broken row) and its lowest id."""

    def take(self, rows: Array) -> Self: ...

    def values(self) -> Array:
        """[rows, slice]: a copy of the logits, with -inf for ids that can never be drawn."""

    def replace(self, rows: Array, values: Array) -> None:
        """Give these rows other logits."""

    def logits_of(self, token_ids: Array) -> Array:
        """The logits of [rows, n] ids, and -inf for those in other slices."""

    def largest(self, counts: Array, most: int) -> Array:
        """[rows, most]: each row's `counts` largest logits in any order, padded with -inf."""

    def draw(self, peak: Peak, cutoff: Cutoff, active: Array) -> Array:
        """[rows, 3]: perturbed score, id and logit of the best of the peak and the tokens kept."""

    def masses(self, peak: Peak, floor: Array, inner: Cutoff, active: Array) -> Array:
        """[rows, 2]: the mass of the logits of at least `floor`, and its part inside `inner`."""

    def histogram(
        self, peak: Peak, floor: Array, prefix: Array, known: int, bits: int, by_mass: bool
    ) -> Array:
        """[rows, 2**bits]: running totals of count or mass, by the rank key's next `bits` bits.

        It covers the logits of at least `floor` whose key starts with the `known` bits of
        `prefix`. selection.py describes the key.
        """

    def count(self, cutoff: Cutoff) -> Array:
        """[rows, 2]: how many logits are above the cutoff's, and how many equal ones it keeps."""

    def nth_equal(self, logit: Array, numbers: Array) -> Array:
        """The id of the n-th token that has `logit`, from 1; or -1 if there is none."""

    def members(self, cutoff: Cutoff, most: int) -> Array:
        """[rows, most]: the lowest ids inside the cutoff, padded with ANY_ID."""


class Device(Protocol):
    """One step's logits on one shard, at each stage where the shared logic looks at them."""

    @property
    def span(self) -> range:
        """The ids of this slice, padding included."""

    def raw(self, rows: Array) -> Rows:
        """As the model gave them, at temperature 1."""

    def penalized(self, rows: Array) -> Rows:
        """After the penalties, and the bias if it comes first."""

    def masked(self, masks: Mapping[int, Bitmask]) -> Rows:
        """Every row after bias, penalties and masks, at its own temperature."""
