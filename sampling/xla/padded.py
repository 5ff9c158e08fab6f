"""Logits in the fixed shapes that compiled graphs need."""

from dataclasses import dataclass, replace
from typing import Self

import jax

from samplepool._integers import round_up

AXIS = "model"
BLOCK = 128  # The ids of a block: as many as a TPU's vector register has lanes.
_LEAST_WIDTH = 1024  # Small vocabularies share their graphs.


def padded_width(vocab_size: int, devices: int = 1) -> int:
    """The width at which each device's slice is whole blocks, so that no logit has to move."""
    return round_up(max(vocab_size, _LEAST_WIDTH), BLOCK * devices)


def row_bucket(rows: int) -> int:
    """The first power of two that is at least `rows`."""
    return 1 << max(rows - 1, 0).bit_length()


def row_buckets(max_rows: int) -> tuple[int, ...]:
    """The buckets of 1 to `max_rows` rows. The sampler takes others too: each is a small graph."""
    return tuple(1 << power for power in range(row_bucket(max_rows).bit_length()))


@dataclass(frozen=True, eq=False)
class PaddedLogits:
    """Rows `start` to `stop` of a float32 [row bucket, padded width] array.

    It is sharded P(None, "model"), and a column is a token id. The padding may hold anything.
    """

    array: jax.Array
    start: int
    stop: int

    def __post_init__(self) -> None:
        if self.array.ndim != 2 or not 0 <= self.start <= self.stop <= self.array.shape[0]:
            raise ValueError(f"{self.array.shape} has no rows {self.start} to {self.stop}")

    @property
    def ndim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, rows: slice) -> Self:
        kept = range(self.start, self.stop)[rows]
        if kept.step != 1:
            raise ValueError("padded logits can only be cut into consecutive rows")
        return replace(self, start=kept.start, stop=kept.start + len(kept))
