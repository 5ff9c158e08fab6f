"""The state that the pool wants of its replicas, whether they run now or start later."""

import hashlib
from dataclasses import replace

from samplepool.workers.messages import Control


class WantedState:
    """`control` is the message for it. Each change makes a new one, with a higher number."""

    def __init__(self, weights_digest: str) -> None:
        self._weights_digest = weights_digest
        self._cache_resets = 0
        self.control = Control(cache_salt=self._cache_salt())

    def set_paused(self, paused: bool) -> None:
        self.control = replace(self.control, number=self.control.number + 1, paused=paused)

    def reset_prefix_cache(self) -> None:
        self._cache_resets += 1
        number = self.control.number + 1
        self.control = replace(self.control, number=number, cache_salt=self._cache_salt())

    def _cache_salt(self) -> bytes:
        """A cached block is good only for the weights that made it, and until the next reset."""
        return hashlib.sha256(f"{self._weights_digest} {self._cache_resets}".encode()).digest()
