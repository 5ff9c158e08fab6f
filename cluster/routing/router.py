"""Which replica gets a request: the one where it causes the least work. No Ray and no clock."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

_PIECE = 32  # Prompts are compared in pieces of this many tokens.
ROW_COST = 64  # One more row beside a request delays it about as much as a prefill of this length.


def prefix_keys(token_ids: Sequence[int], salt: bytes = b"") -> list[int]:
    """A key for each whole piece and all before it. A collision only costs a cache miss."""
    keys = []
    key = hash(salt)
    for start in range(0, len(token_ids) - _PIECE + 1, _PIECE):
        key = hash((key, *token_ids[start : start + _PIECE]))
        keys.append(key)
    return keys


class Router(Generic[Replica]):
    """It guesses each replica's prefix cache from the prompts that it has sent there."""

    def __init__(self) -> None:
        self._sent: dict[Replica, OrderedDict[int, None]] = {}  # Keys, the oldest first.
        self._capacity: dict[Replica, int] = {}  # In pieces.

    def add(self, replica: Replica, cache_tokens: int) -> None:
        self._sent[replica] = OrderedDict()
        self._capacity[replica] = cache_tokens // _PIECE

    def remove(self, replica: Replica) -> None:
        del self._sent[replica]
        del self._capacity[replica]

    def forget_prefixes(self) -> None:
        for keys in self._sent.values():
            keys.clear()

    def choose(self, keys: Sequence[int], rows: Mapping[Replica, int]) -> Replica:
        """One of the replicas in `rows`, which gives how many rows each has."""

        def cost(replica: Replica) -> int:
            return rows[replica] * ROW_COST - self._cached_tokens(replica, keys)

        chosen = min(rows, key=cost)
        sent = self._sent[chosen]
        for key in reversed(keys):  # As in the cache itself, a prefix's end is dropped first.
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > self._capacity[chosen]:
            sent.popitem(last=False)
        return chosen

    def _cached_tokens(self, replica: Replica, keys: Sequence[int]) -> int:
        sent = self._sent[replica]
        pieces = next((index for index, key in enumerate(keys) if key not in sent), len(keys))
        return pieces * _PIECE
