"""How long a group's steps take, by their number of tokens. No Ray and no clock."""

import bisect
from typing import NamedTuple

_MAX_RISE = 1.1  # A step can be slow by chance, but not fast.
_RETRY_AFTER = 20  # Choices that may go elsewhere before an idle group gets another chance.


class _Timing(NamedTuple):
    tokens: int
    seconds: float


class StepTimes:
    """Keeps a timing for each power of two of tokens, and interpolates between them.

    A rate would not do: a GPU takes about as long for 50 rows as for one, and a CPU does not.
    """

    def __init__(self) -> None:
        self._latest: dict[int, _Timing] = {}
        self._best: dict[int, _Timing] = {}
        self._passed_over = 0

    def observe(self, tokens: int, seconds: float) -> None:
        size_class = tokens.bit_length()
        if size_class in self._latest:
            seconds = min(seconds, self.predict(tokens) * _MAX_RISE)
        if size_class not in self._best or seconds < _interpolate(self._best, tokens):
            self._best[size_class] = _Timing(tokens, seconds)
        self._latest[size_class] = _Timing(tokens, seconds)
        self._passed_over = 0

    def note_passed_over(self) -> None:
        """Only a group with work is timed, so one slow spell could keep it idle for good."""
        self._passed_over += 1
        if self._passed_over == _RETRY_AFTER:
            self._latest = dict(self._best)

    def predict(self, tokens: int) -> float:
        """The seconds of a step of this size, or 0 until something has been measured."""
        return _interpolate(self._latest, tokens)


def _interpolate(measured: dict[int, _Timing], tokens: int) -> float:
    timings = sorted(measured.values())
    if not timings:
        return 0.0
    largest = timings[-1]
    if tokens >= largest.tokens:
        return largest.seconds * tokens / largest.tokens
    index = bisect.bisect_left(timings, (tokens, 0.0))
    if index == 0:
        return timings[0].seconds
    below, above = timings[index - 1 : index + 1]
    rise = (above.seconds - below.seconds) * (tokens - below.tokens)
    return below.seconds + rise / (above.tokens - below.tokens)
