"""The choices that wait in the pool for a replica."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence

from samplepool.cluster.errors import PoolBusyError
from samplepool.cluster.requests.state import Choice, Kinds

OrderedChoices = OrderedDict[Choice, None]  # An ordered set.


class _KindQueue:
    """The choices that may run on one set of device kinds."""

    def __init__(self) -> None:
        self.queued = OrderedChoices()
        self.overflow = OrderedChoices()  # Their callers wait for room in `queued`.
        self.held = OrderedChoices()  # They came to the head of `queued`, and may not begin yet.

    def __len__(self) -> int:
        return self.occupied + len(self.overflow)

    @property
    def occupied(self) -> int:
        return len(self.queued) + len(self.held)


class WaitQueue:
    """It has a queue for each set of kinds, so a slow kind holds up only those that need it."""

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._queues: dict[Kinds, _KindQueue] = defaultdict(_KindQueue)
        self._must_hold: Callable[[Choice], bool] | None = None

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    @property
    def is_holding(self) -> bool:
        return self._must_hold is not None

    def add(self, choices: Sequence[Choice], wait: bool) -> None:
        """Without `wait`, all are refused with PoolBusyError if any queue would overflow."""
        if not wait:
            for kinds in {choice.request.kinds for choice in choices}:
                self._require_room(self._queues[kinds], len(choices))
        for choice in choices:
            queue = self._queues[choice.request.kinds]
            if wait:
                queue.overflow[choice] = None
            else:
                queue.queued[choice] = None

    def put_first(self, choice: Choice) -> None:
        queued = self._queues[choice.request.kinds].queued
        queued[choice] = None
        queued.move_to_end(choice, last=False)

    def hold(self, must_hold: Callable[[Choice], bool] | None) -> None:
        """Let other choices pass these, until a call with None puts them first again."""
        self._must_hold = must_hold
        for queue in self._queues.values():
            while queue.held:
                self.put_first(queue.held.popitem()[0])

    def heads(self) -> list[tuple[Choice, int]]:
        """Each queue's first choice and its length, with the oldest choice first."""
        heads = []
        for queue in self._queues.values():
            if not queue.queued:
                self._take_overflow(queue)
            if self._must_hold:
                self._skip_held(queue, self._must_hold)
            if queue.queued:
                heads.append((next(iter(queue.queued)), len(queue)))
        return sorted(heads, key=lambda head: head[0].request.arrived)

    def discard(self, choice: Choice) -> bool:
        """Returns whether it was waiting."""
        for queue in self._queues.values():
            for choices in (queue.queued, queue.overflow, queue.held):
                if choice in choices:
                    del choices[choice]
                    return True
        return False

    def _skip_held(self, queue: _KindQueue, must_hold: Callable[[Choice], bool]) -> None:
        while queue.queued and must_hold(next(iter(queue.queued))):
            queue.held[queue.queued.popitem(last=False)[0]] = None
            if not queue.queued:
                self._take_overflow(queue)

    def _require_room(self, queue: _KindQueue, count: int) -> None:
        if queue.occupied and queue.occupied + count > self._max_queued:
            limit = f"max_queued_requests is {self._max_queued}"
            raise PoolBusyError(f"the pool is busy: {queue.occupied} are waiting, and {limit}")
        self._take_overflow(queue)  # They came earlier than the new ones.

    def _take_overflow(self, queue: _KindQueue) -> None:
        """Callers that can wait fill only half of the queue, which leaves room for the others."""
        while queue.overflow and queue.occupied < max(self._max_queued // 2, 1):
            choice, _ = queue.overflow.popitem(last=False)
            queue.queued[choice] = None
