"""Whose row goes next, and whose makes way. The pool's queue and each driver's follow these rules.

1. A lower `priority` goes first.
2. Then the caller that holds the fewest rows.
3. Then that caller's oldest call, unless it holds a turn of rows more than another. Within a turn
   a call's rows stay together, since they often share a prompt.
4. A call that has started a run of rows goes behind its caller's others. Long prompts or a small KV
   cache may keep it from ever holding a whole turn.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from samplepool.cluster.messages import Flow

Item = TypeVar("Item", bound=Hashable)
Key = TypeVar("Key", bound=Hashable)

_LONGEST_TURN = 16


class FlowCounts:
    """How many rows each flow holds, where a batch has `batch_size`."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.turn = min(max(batch_size // 2, 1), _LONGEST_TURN)
        self._callers: dict[int, Counter[str]] = {}  # By priority.
        self._calls: dict[tuple[int, str], Counter[int]] = {}  # By priority and caller.

    def add(self, flow: Flow) -> None:
        self._callers.setdefault(flow.priority, Counter())[flow.caller] += 1
        self._calls.setdefault(flow[:2], Counter())[flow.call] += 1

    def remove(self, flow: Flow) -> None:
        _count_down(self._callers, flow.priority, flow.caller)
        _count_down(self._calls, flow[:2], flow.call)

    def choose_caller(self, priority: int, callers: Iterable[str]) -> str:
        return _first_with_fewest(callers, self._callers.get(priority, {}), turn=1)

    def choose_call(self, priority: int, caller: str, calls: Iterable[int]) -> int:
        return _first_with_fewest(calls, self._calls.get((priority, caller), {}), self.turn)

    def yields_to(self, flow: Flow) -> Flow | None:
        """A flow that should give `flow` one of its rows, and would not be owed it back."""
        last = max(self._callers, default=flow.priority - 1)
        if last < flow.priority:
            return None
        callers = self._callers[last]
        [(caller, held)] = callers.most_common(1)
        if last > flow.priority or held > callers[flow.caller] + 1:
            [(call, _)] = self._calls[last, caller].most_common(1)
            return Flow(last, caller, call)
        if calls := self._calls.get(flow[:2]):
            [(call, held)] = calls.most_common(1)
            if held > calls[flow.call] + self.turn:
                return flow._replace(call=call)
        return None

    def holds_a_turn(self, caller: str) -> bool:
        """Whether it has that many rows, at all priorities together."""
        return sum(callers[caller] for callers in self._callers.values()) >= self.turn

    def is_starved(self, flow: Flow) -> bool:
        """Whether it holds less than a turn, and another holds more than its share."""
        larger = self.yields_to(flow)
        if larger is None:
            return False
        calls = self._calls.get(flow[:2], Counter())
        held = calls[flow.call] if larger[:2] == flow[:2] else calls.total()
        return held < self.turn


class FairQueue(Generic[Item]):
    """Its order follows `held`, which its user keeps up to date. A flow's items keep theirs.

    A call may have `run` items taken, and after that only one each time that it comes to the front.
    """

    def __init__(self, held: FlowCounts, run: int) -> None:
        self._held = held
        self._run = run
        self._taken = Counter[Flow]()  # Since the flow last had nothing waiting.
        self._flow_of: dict[Item, Flow] = {}
        self.waiting_by_caller = Counter[str]()
        self._priorities: list[int] = []  # Sorted.
        # By priority, caller and call. The last level is an ordered set.
        self._tree: dict[int, OrderedDict[str, OrderedDict[int, OrderedDict[Item, None]]]] = {}

    def __len__(self) -> int:
        return len(self._flow_of)

    def __contains__(self, item: Item) -> bool:
        return item in self._flow_of

    def append(self, item: Item, flow: Flow) -> None:
        if flow.priority not in self._tree:
            self._tree[flow.priority] = OrderedDict()
            bisect.insort(self._priorities, flow.priority)
        calls = self._tree[flow.priority].setdefault(flow.caller, OrderedDict())
        if flow.call not in calls:
            calls[flow.call] = OrderedDict()
            front = flow._replace(call=next(iter(calls)))
            if self._taken[front] >= self._run:
                self._taken[front] = self._run - 1  # So that it gets one before it is passed again.
                calls.move_to_end(front.call)
        calls[flow.call][item] = None
        self.waiting_by_caller[flow.caller] += item not in self._flow_of
        self._flow_of[item] = flow

    def put_first(self, item: Item, flow: Flow) -> None:
        """Ahead of all that the rules would not put before it."""
        self.append(item, flow)
        callers = self._tree[flow.priority]
        callers.move_to_end(flow.caller, last=False)
        callers[flow.caller].move_to_end(flow.call, last=False)
        callers[flow.caller][flow.call].move_to_end(item, last=False)

    def first(self) -> Item:
        priority = self._priorities[0]
        callers = self._tree[priority]
        caller = self._held.choose_caller(priority, callers)
        call = self._held.choose_call(priority, caller, callers[caller])
        return next(iter(callers[caller][call]))

    def take(self, item: Item) -> None:
        """It is served, so its caller goes behind those that hold as many rows."""
        flow = self._flow_of[item]
        callers = self._tree[flow.priority]
        callers.move_to_end(flow.caller)
        self._taken[flow] += 1
        if self._taken[flow] >= self._run:
            callers[flow.caller].move_to_end(flow.call)
        self.discard(item)

    def discard(self, item: Item) -> bool:
        """Returns whether it was waiting."""
        flow = self._flow_of.pop(item, None)
        if flow is None:
            return False
        self.waiting_by_caller[flow.caller] -= 1
        if not self.waiting_by_caller[flow.caller]:
            del self.waiting_by_caller[flow.caller]
        callers = self._tree[flow.priority]
        calls = callers[flow.caller]
        del calls[flow.call][item]
        if not calls[flow.call]:
            del calls[flow.call]
            del self._taken[flow]
        if not calls:
            del callers[flow.caller]
        if not callers:
            del self._tree[flow.priority]
            del self._priorities[bisect.bisect_left(self._priorities, flow.priority)]
        return True


def _first_with_fewest(keys: Iterable[Key], held: dict[Key, int], turn: int) -> Key:
    """It stops at one that holds no whole turn, so a long queue is not read through."""
    passed = []
    for key in keys:
        if held.get(key, 0) < turn:
            return key
        passed.append(key)
    return min(passed, key=lambda key: held[key] // turn)


def _count_down(counters: dict[Key, Counter[Item]], group: Key, key: Item) -> None:
    """No entry stays at 0, since callers and calls come and go."""
    counter = counters[group]
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
    if not counter:
        del counters[group]
