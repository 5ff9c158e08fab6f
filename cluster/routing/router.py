"""Which replica gets a request: the one where it causes the least work. No Ray and no clock."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Target = TypeVar("Target", bound=Hashable)

_PIECE = 32  # Prompts are compared in pieces of this many tokens.
ROW_COST = 64  # One more row beside a request delays it about as much as a prefill of this length.


def prefix_keys(token_ids: Sequence[int]) -> list[int]:
    """A key for each whole piece and all before it. A collision only costs a cache miss."""
    keys, key = [], 0
    for start in range(0, len(token_ids) - _PIECE + 1, _PIECE):
        key = hash((key, *token_ids[start : start + _PIECE]))
        keys.append(key)
    return keys


class Router(Generic[Target]):
    """It guesses each replica's prefix cache from what it has sent there."""

    def __init__(self) -> None:
        self._sent: dict[Target, OrderedDict[int, None]] = {}
        self._capacity: dict[Target, int] = {}

    def add(self, target: Target, cache_tokens: int) -> None:
        self._sent[target], self._capacity[target] = OrderedDict(), cache_tokens // _PIECE

    def remove(self, target: Target) -> None:
        del self._sent[target], self._capacity[target]

    def choose(self, keys: Sequence[int], rows: Mapping[Target, int]) -> Target:
        """One of the targets in `rows`, which gives how many rows each has."""
        target = min(rows, key=lambda one: rows[one] * ROW_COST - self._cached(one, keys))
        sent = self._sent[target]
        for key in reversed(keys):  # As in the cache itself, a prefix's end is dropped first.
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > self._capacity[target]:
            sent.popitem(last=False)
        return target

    def _cached(self, target: Target, keys: Sequence[int]) -> int:
        sent = self._sent[target]
        return _PIECE * next((at for at, key in enumerate(keys) if key not in sent), len(keys))
