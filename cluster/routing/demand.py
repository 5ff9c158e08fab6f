"""How much work a pool has, for autoscaling."""

from typing import NamedTuple


class Demand(NamedTuple):
    running: int  # These two count choices.
    waiting: int
    longest_wait: float  # The age in seconds of the oldest request with a choice yet to start.
    caches: float  # How many replicas' KV caches the running choices fill.
