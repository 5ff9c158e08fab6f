"""A pool's throughput and latency over the last minute, for `status`."""

import math
import time
from collections.abc import Iterable

import numpy as np

_WINDOW_SECONDS = 60
_MOST_TIMES = 4096


class RecentActivity:
    """One thread at a time may `add`, and any may read.

    It keeps rings in arrays. Each Python object that outlived a crowd of requests would hold on to
    a MiB of the memory that the crowd took.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        # Each line has a moment, and then that second's tokens or a time to the first token.
        self._tokens = np.full((_WINDOW_SECONDS + 1, 2), -np.inf)
        self._first_tokens = np.full((_MOST_TIMES, 2), -np.inf)
        self._next_line = 0

    def add(self, tokens: int, times_to_first_token: Iterable[float]) -> None:
        now = time.monotonic()
        second = self._tokens[int(now) % len(self._tokens)]
        if second[0] != int(now):
            second[:] = int(now), 0
        second[1] += tokens
        for seconds in times_to_first_token:
            self._first_tokens[self._next_line] = now, seconds
            self._next_line = (self._next_line + 1) % _MOST_TIMES

    def tokens_per_second(self) -> float:
        now = time.monotonic()
        since = now - _WINDOW_SECONDS
        moments, counts = self._tokens.copy().T
        return float(counts[moments >= since].sum()) / (now - max(since, self._started))

    def time_to_first_token(self, share: float) -> float | None:
        """The least that this share of the requests stayed within. None without any."""
        moments, times = self._first_tokens.copy().T
        times = np.sort(times[moments >= time.monotonic() - _WINDOW_SECONDS])
        return float(times[math.ceil(share * len(times)) - 1]) if len(times) else None
