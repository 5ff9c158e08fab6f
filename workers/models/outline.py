"""What a pool has to know of a model, whichever back end runs it."""

from typing import NamedTuple


class Outline(NamedTuple):
    vocab_size: int
    max_positions: int
    layers: int
    short_positions: int | None = None  # See `Rope.short_positions`.
