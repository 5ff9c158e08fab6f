"""What the CPU's pipeline, filters and ranking need from its kernels."""

from collections.abc import Mapping
from typing import Protocol, Self

from samplepool.sampling.primitives import Array, Bitmask, Cutoff, Peak


class SliceRows(Protocol):
    """Queries on some rows of one slice of the vocabulary. Ids are always the global ones.

    Where a query takes `active`, its result may hold anything for the other rows.
    """

    @property
    def temperatures(self) -> Array: ...

    @property
    def peaks(self) -> Array:
        """[rows, 2]: the largest logit (+inf in a broken row) and the lowest id that has it."""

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
        """[rows, 3]: the score plus noise, the id and the logit of this slice's winner.

        The candidates are the tokens inside `cutoff`, and the peak even if another slice has it.
        """

    def masses(self, peak: Peak, floor: Array, inner: Cutoff, active: Array) -> Array:
        """[rows, 2]: the mass of the logits of at least `floor`, and its part inside `inner`."""

    def surely_inside(self, peak: Peak, share: Array, inner: Cutoff, active: Array) -> Array:
        """For whole rows only: set where `inner` is sure to have less than `share` of the mass.

        It reads only as much as it needs, and leaves a close call unset.
        """

    def nucleus(self, peak: Peak, floor: Array, share: Array) -> tuple[Cutoff, Array]:
        """For whole rows only: `Ranking.nucleus`."""

    def histogram(
        self,
        peak: Peak,
        floor: Array,
        prefix: Array,
        known: int,
        bits: int,
        by_mass: bool,
        centers: Array | None,
    ) -> Array:
        """[rows, 2**bits]: running totals of count or mass, by the rank key's next `bits` bits.

        It covers the logits of at least `floor` whose key starts with the `known` bits of
        `prefix`. selection.py describes the key. With `centers`, the floor and the key are not of
        a logit but of its closeness: minus the distance of its gap to the peak from the center.
        """

    def spread(self, peak: Peak, scales: Array) -> tuple[Array, Array]:
        """The lowest unmasked logit, and [rows, 3] sums over all unmasked ones.

        They are of 1, of the gap to the peak times `scales` and rounded, and of its square.
        """

    def moments(self, peak: Peak) -> Array:
        """[rows, 2]: the whole mass, and the sum of mass times the size of the score in base 2."""

    def keep(self, peak: Peak, cutoff: Cutoff, centers: Array, radii: Array, active: Array) -> None:
        """Mask the tokens outside the cutoff or the band, in the array that `replace` was given."""

    def count(self, cutoff: Cutoff) -> Array:
        """[rows, 2]: how many logits are above the cutoff's, and how many equal ones it keeps."""

    def nth_equal(self, logit: Array, numbers: Array) -> Array:
        """The id of the n-th token that has `logit`, counted from 1, or -1 if there is none."""

    def members(self, cutoff: Cutoff, most: int) -> Array:
        """[rows, most]: the lowest ids inside the cutoff, padded with ANY_ID."""


class StepLogits(Protocol):
    """One step's logits on one shard, at each stage where the pipeline reads them."""

    @property
    def span(self) -> range:
        """The ids of this slice, padding included."""

    def raw(self, rows: Array) -> SliceRows:
        """These rows as the model gave them, at temperature 1."""

    def penalized(self, rows: Array) -> SliceRows:
        """These rows after the penalties, and after the bias if the convention adds it first."""

    def masked(self, masks: Mapping[int, Bitmask]) -> SliceRows:
        """Every row after bias, penalties and masks, at its own temperature."""
