"""How long a group's steps take, by their number of tokens. No Ray and no clock."""

import bisect

_MOST_RISE = 1.1  # A step can be slow by chance, but not fast.
_PATIENCE = 20  # Choices that may go elsewhere before an idle group gets another chance.


class Pace:
    """A rate would not do: a GPU takes about as long for 50 rows as for one, and a CPU does not."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, float]] = {}  # One for each power of two.
        self._best: dict[int, tuple[int, float]] = {}
        self._passed_over = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens.bit_length() in self._latest:
            seconds = min(seconds, self.seconds(tokens) * _MOST_RISE)
        if tokens.bit_length() not in self._best or seconds < _between(self._best, tokens):
            self._best[tokens.bit_length()] = tokens, seconds
        self._latest[tokens.bit_length()], self._passed_over = (tokens, seconds), 0

    def note_passed_over(self) -> None:
        """Only a group with work is timed, so one slow spell could keep it idle for good."""
        self._passed_over += 1
        if self._passed_over == _PATIENCE:
            self._latest = dict(self._best)

    def seconds(self, tokens: int) -> float:
        """0 until something has been measured."""
        return _between(self._latest, tokens)


def _between(measured: dict[int, tuple[int, float]], tokens: int) -> float:
    points = sorted(measured.values())
    if not points:
        return 0.0
    if tokens >= points[-1][0]:
        return points[-1][1] * tokens / points[-1][0]
    above = bisect.bisect_left(points, (tokens, 0.0))
    if not above:
        return points[0][1]
    (few, short), (many, long) = points[above - 1 : above + 1]
    return short + (long - short) * (tokens - few) / (many - few)
