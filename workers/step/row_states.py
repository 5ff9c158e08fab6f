"""Which recurrent state each of a row's tokens reads, and which one it writes."""

from collections.abc import Sequence

from samplepool.workers.messages import StateMark


class RowStates:
    """Follows the driver's marks. See `StateMark`, and `FlatBatch.states` for the result."""

    def __init__(self, length: int) -> None:
        self._marks: list[StateMark] = []
        self._length = length  # How many tokens have gone into its states.

    def add(self, marks: Sequence[StateMark]) -> None:
        self._marks += marks

    def rewind(self, length: int) -> None:
        while self._marks[-1].position >= length:
            self._marks.pop()
        self._length = length

    def run(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The states that the tokens at these positions read and write."""
        marks = self._marks
        while len(marks) > 1 and marks[1].position < start:
            del marks[0]
        starts = {mark.position: mark.state for mark in marks}
        state = marks[0].state if start else 0
        pairs = []
        for position in range(start, stop):
            written = starts.get(position, state)
            pairs.append((written, 0) if position < self._length else (state, written))
            state = written
        self._length = max(self._length, stop)
        return pairs
