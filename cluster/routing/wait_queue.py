"""The choices that wait for a replica, in one line for each set of device kinds that will do."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from samplepool.cluster.errors import PoolBusyError
from samplepool.cluster.requests.state import Choice, Kinds

Queue = OrderedDict[Choice, None]


class Line:
    def __init__(self) -> None:
        self.queue = Queue()
        self.patient = Queue()  # Choices whose callers wait for room in the queue.

    def __len__(self) -> int:
        return len(self.queue) + len(self.patient)


class Backlog:
    """A kind that is slow or down holds up no request that does not need it."""

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._lines: dict[Kinds, Line] = defaultdict(Line)

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, choices: Sequence[Choice], wait: bool) -> None:
        """Without `wait`, all are refused if any line would overflow."""
        for kinds in () if wait else {choice.record.kinds for choice in choices}:
            line = self._lines[kinds]
            if line.queue and len(line.queue) + len(choices) > self._max_queued:
                limit = f"max_queued_requests is {self._max_queued}"
                raise PoolBusyError(f"the pool is busy: {len(line.queue)} are waiting, and {limit}")
            self._let_in(line)
        for choice in choices:
            line = self._lines[choice.record.kinds]
            (line.patient if wait else line.queue)[choice] = None

    def put_first(self, choice: Choice) -> None:
        queue = self._lines[choice.record.kinds].queue
        queue[choice] = None
        queue.move_to_end(choice, last=False)

    def heads(self) -> list[tuple[Choice, int]]:
        """Each line's first choice and its length, oldest first."""
        lines = [line for line in self._lines.values() if line.queue or self._let_in(line)]
        heads = [(next(iter(line.queue)), len(line)) for line in lines]
        return sorted(heads, key=lambda head: head[0].record.arrived)

    def discard(self, choice: Choice) -> bool:
        """Returns whether it was waiting."""
        for line in self._lines.values():
            for queue in (line.queue, line.patient):
                if choice in queue:
                    del queue[choice]
                    return True
        return False

    def _let_in(self, line: Line) -> bool:
        """Callers that can wait fill only half of the queue, which leaves room for the others."""
        while line.patient and len(line.queue) < max(self._max_queued // 2, 1):
            line.queue[line.patient.popitem(last=False)[0]] = None
        return bool(line.queue)
