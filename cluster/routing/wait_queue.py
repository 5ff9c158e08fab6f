"""The choices that wait in the pool for a replica."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from samplepool.cluster.errors import PoolBusyError
from samplepool.cluster.fair_queue import FairQueue, FlowCounts
from samplepool.cluster.requests.state import Choice, Kinds, RequestState


class _KindQueue:
    """The choices that may run on one set of device kinds."""

    def __init__(self, assigned: FlowCounts) -> None:
        self.queued = FairQueue[Choice](assigned, run=assigned.batch_size)
        self.held: dict[Choice, None] = {}  # They came to the head, and may not begin yet.
        self.unlimited: set[Choice] = set()  # Those of both whose callers can wait for room.

    def __len__(self) -> int:
        return len(self.queued) + len(self.held)

    def occupied(self, max_queued: int) -> int:
        """Callers that can wait fill only half of the queue, which leaves room for the others."""
        return len(self) - max(len(self.unlimited) - max(max_queued // 2, 1), 0)


class WaitQueue:
    """It has a queue for each set of kinds, so a slow kind holds up only those that need it.

    `assigned` counts the choices that are on replicas.
    """

    def __init__(self, max_queued: int, assigned: FlowCounts) -> None:
        self._max_queued = max_queued
        self._queues: dict[Kinds, _KindQueue] = defaultdict(lambda: _KindQueue(assigned))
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
                self._require_room(self._queues[kinds], len(choices), choices[0].request)
        for choice in choices:
            queue = self._queues[choice.request.kinds]
            queue.queued.append(choice, choice.request.flow)
            if wait:
                queue.unlimited.add(choice)

    def put_first(self, choice: Choice) -> None:
        self._queues[choice.request.kinds].queued.put_first(choice, choice.request.flow)

    def hold(self, must_hold: Callable[[Choice], bool] | None) -> None:
        """Let other choices pass these, until a call with None puts them first again."""
        self._must_hold = must_hold
        for queue in self._queues.values():
            while queue.held:
                self.put_first(queue.held.popitem()[0])

    def heads(self) -> list[tuple[Choice, int]]:
        """Each queue's first choice and its length, by priority and then by age."""
        heads = []
        for queue in self._queues.values():
            while self._must_hold and queue.queued and self._must_hold(queue.queued.first()):
                choice = queue.queued.first()
                queue.queued.discard(choice)
                queue.held[choice] = None
            if queue.queued:
                heads.append((queue.queued.first(), len(queue)))
        return sorted(
            heads, key=lambda head: (head[0].request.params.priority, head[0].request.arrived)
        )

    def take(self, choice: Choice) -> None:
        """One of the `heads` has been given a replica."""
        for queue in self._queues.values():
            if choice in queue.queued:
                queue.queued.take(choice)
                queue.unlimited.discard(choice)

    def discard(self, choice: Choice) -> bool:
        """Returns whether it was waiting."""
        for queue in self._queues.values():
            if queue.queued.discard(choice) or choice in queue.held:
                queue.held.pop(choice, None)
                queue.unlimited.discard(choice)
                return True
        return False

    def _require_room(self, queue: _KindQueue, count: int, request: RequestState) -> None:
        if request.tenant:  # One tenant's flood must not get the others refused.
            by_caller = queue.queued.waiting_by_caller
            callers = len(by_caller) + (request.flow.caller not in by_caller)
            if (
                callers > 1
                and by_caller[request.flow.caller] + count <= self._max_queued // callers
            ):
                return
        occupied = queue.occupied(self._max_queued)
        if occupied and occupied + count > self._max_queued:
            limit = f"max_queued_requests is {self._max_queued}"
            raise PoolBusyError(f"the pool is busy: {occupied} are waiting, and {limit}")
