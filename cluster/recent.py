"""A pool's throughput and latency over the last minute, for `status`."""

import math
import time
from collections import deque
from collections.abc import Iterable

_WINDOW_SECONDS = 60
_MOST_TIMES = 4096


class RecentActivity:
    """One thread at a time may `add`, and any may read."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._tokens: deque[list[int]] = deque(
            maxlen=_WINDOW_SECONDS + 1
        )  # A second, and its count.
        self._first_tokens: deque[tuple[float, float]] = deque(maxlen=_MOST_TIMES)

    def add(self, tokens: int, times_to_first_token: Iterable[float]) -> None:
        now = time.monotonic()
        if not self._tokens or self._tokens[-1][0] != int(now):
            self._tokens.append([int(now), 0])
        self._tokens[-1][1] += tokens
        self._first_tokens.extend([(now, seconds) for seconds in times_to_first_token])

    def tokens_per_second(self) -> float:
        now = time.monotonic()
        since = now - _WINDOW_SECONDS
        tokens = sum(count for second, count in self._tokens.copy() if second >= since)
        return tokens / (now - max(since, self._started))

    def time_to_first_token(self, share: float) -> float | None:
        """The least that this share of the requests stayed within. None without any."""
        since = time.monotonic() - _WINDOW_SECONDS
        times = sorted(seconds for moment, seconds in self._first_tokens.copy() if moment >= since)
        return times[math.ceil(share * len(times)) - 1] if times else None
