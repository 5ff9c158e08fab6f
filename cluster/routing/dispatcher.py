"""Where each unfinished choice is: in a queue, or on a replica. No Ray and no threads.

It also finds the request that crashes replicas. A crash counts against every choice that was on
the replica. A choice's count is cleared once it gets past the token where it was, which the one
that causes the crash never does. When it has one retry left, a choice is isolated: it runs alone on
a replica. So only a choice that crashes a replica by itself is ever failed.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from samplepool._integers import ceil_div
from samplepool.cluster.fair_queue import FlowCounts
from samplepool.cluster.messages import Flow, GiveBack, Release, Report
from samplepool.cluster.requests.remote import RemoteChoice
from samplepool.cluster.requests.state import Choice, RequestState
from samplepool.cluster.routing.channel import ReplicaChannel
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.routing.router import Router, prefix_keys
from samplepool.cluster.routing.wait_queue import WaitQueue
from samplepool.workers.messages import Control

Affects = Callable[[RequestState], bool]

_MOVE_AFTER_SECONDS = 0.5  # A shorter wait is not worth leaving a cached prefix for.


class DispatchPolicy(NamedTuple):
    max_queued: int
    max_retries: int
    max_unreported: int  # The most tokens of a row that a replica may have drawn and not reported.
    batch_size: int = 256  # The smallest of any group.


class LostWork(NamedTuple):
    """The choices that were on a replica when it was lost."""

    interrupted: list[Choice]
    out_of_retries: list[Choice]  # They are in no queue, and fail unless a lost node was the cause.


@dataclass
class _CrashHistory:
    count: int = 0
    cleared_at: int = 0  # The length of output that shows the choice to be harmless.
    crashed_alone_on: int | None = None  # That replica may be the one at fault.


class Dispatcher:
    def __init__(self, policy: DispatchPolicy) -> None:
        self.channels: list[ReplicaChannel] = []
        self._policy = policy
        self._router = Router[ReplicaChannel]()
        self._epochs = itertools.count()
        self._row_numbers = itertools.count()
        self._assigned_flows = FlowCounts(policy.batch_size)
        self._queue = WaitQueue(policy.max_queued, self._assigned_flows)
        self._to_isolate = OrderedDict[Choice, None]()  # They wait for a replica to themselves.
        self._recalled: set[Choice] = set()  # They wait for their front end to send their history.
        self._given_back_by: dict[Choice, ReplicaChannel] = {}
        self._channel_of: dict[Choice, ReplicaChannel] = {}
        self._crashes: dict[Choice, _CrashHistory] = {}

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._to_isolate) + len(self._recalled)

    @property
    def is_holding(self) -> bool:
        return self._queue.is_holding

    def enqueue(self, requests: Iterable[RequestState], wait: bool) -> None:
        self._queue.add([choice for request in requests for choice in request.choices], wait)

    def remove(self, choice: Choice) -> None:
        """Take it out of its queue, or tell its replica to release it."""
        self._crashes.pop(choice, None)
        if channel := self._channel_of.get(choice):
            self._unassign(choice, channel)
            channel.commands.append(Release(choice.row))
        else:
            self._queue.discard(choice)
            self._to_isolate.pop(choice, None)
            self._recalled.discard(choice)
            self._given_back_by.pop(choice, None)

    def resume(self, choice: Choice) -> None:
        """Its front end has sent its history."""
        if choice not in self._recalled:  # It has ended meanwhile.
            return
        self._recalled.remove(choice)
        choice.request.unpin_if_unstarted()
        if history := self._crashes.get(choice):
            history.cleared_at = max(history.cleared_at, self._past_unreported(choice))
        self._requeue([choice])

    def accept_report(self, channel: ReplicaChannel, report: Report) -> None:
        """Call it once the report's tokens have been taken in."""
        channel.ended.update(row for row in report.ended if row in channel.assigned)
        for row, length in report.lengths.items():
            if isinstance(choice := channel.assigned.get(row), RemoteChoice):
                choice.reported_length = length
        given_back = [channel.assigned[row] for row in report.given_back if row in channel.assigned]
        for choice in given_back:
            self._unassign(choice, channel)
            self._given_back_by[choice] = channel
        self._requeue(given_back)
        self._share_waiting_rows(channel)
        self._clear_survived_crashes()

    def assign(self) -> bool:
        """Hand waiting choices to the replicas that have room. Returns whether any moved."""
        assigned_before = len(self._channel_of)
        available = [channel for channel in self.channels if not channel.isolated]
        if self._to_isolate and len(available) == len(self.channels):  # One at a time.
            self._isolate_next(available)

        last_request = None
        keys: list[int] = []
        while found := self._next_assignment(available):
            choice, rows_by_channel = found
            if choice.request is not last_request:  # A request's choices share their keys.
                last_request = choice.request
                keys = prefix_keys(last_request.prompt_token_ids, last_request.cache_salt)
            self._queue.take(choice)
            self._send(choice, self._router.choose(keys, rows_by_channel))
            busy_groups = {channel.group for channel in available if channel.rows}
            for group in {channel.group for channel in available} - busy_groups:
                group.step_times.note_passed_over()
        return len(self._channel_of) > assigned_before

    def hold(self, running: Sequence[RequestState], affects: Affects) -> None:
        """Until `release`, none of the requests that `affects` picks begins but the `running`."""
        allowed = set(running)
        self._queue.hold(lambda choice: choice.request not in allowed and affects(choice.request))

    def release(self) -> None:
        self._queue.hold(None)

    def forget_prefixes(self) -> None:
        self._router.forget_prefixes()

    def is_still_needed(self, channel: ReplicaChannel) -> bool:
        """Whether a draining replica is the last that can finish a request which has begun."""
        heads = [choice for choice, _ in self._queue.heads()]
        waiting = [*self._to_isolate, *self._recalled, *heads]
        return any(channel in self._eligible(choice, self.channels) for choice in waiting)

    def open_channel(
        self, replica: int, group: Group, cache_tokens: int, control: Control
    ) -> ReplicaChannel:
        channel = ReplicaChannel(
            replica=replica,
            group=group,
            epoch=next(self._epochs),
            first_control=control,
            acknowledged=control.number,
        )
        self.channels.append(channel)
        self._router.add(channel, cache_tokens)
        return channel

    def close_channel(self, channel: ReplicaChannel) -> LostWork:
        """Its choices go back to the head of the queue at once, before the cause is known."""
        self.channels.remove(channel)
        self._router.remove(channel)
        interrupted = list(channel.assigned.values())
        out_of_retries = []
        to_retry = []
        for choice in interrupted:
            if not choice.lacks_history:
                choice.request.unpin_if_unstarted()
            if self._count_crash(choice, channel):
                to_retry.append(choice)
            else:
                out_of_retries.append(choice)
            self._unassign(choice, channel)
        self._requeue(to_retry)
        return LostWork(interrupted, out_of_retries)

    def evacuate(self, channel: ReplicaChannel) -> None:
        """Move its choices, with no crash counted against them."""
        moving = [choice for row, choice in channel.assigned.items() if row not in channel.ended]
        for choice in moving:
            self._unassign(choice, channel)
            channel.commands.append(Release(choice.row))
        self._requeue(moving)

    def discount_crash(self, lost: LostWork) -> None:
        """The replica went with its node, which is no request's fault."""
        for choice in lost.interrupted:
            if choice in self._crashes:
                self._crashes[choice].count -= 1
        held_back = [choice for choice in lost.interrupted if choice in self._to_isolate]
        held_back += lost.out_of_retries
        for choice in held_back:
            self._to_isolate.pop(choice, None)
        self._requeue([choice for choice in held_back if not choice.finish_reason])

    def _unassign(self, choice: Choice, channel: ReplicaChannel) -> None:
        del self._channel_of[choice]
        del channel.assigned[choice.row]
        channel.ended.discard(choice.row)
        self._assigned_flows.remove(choice.request.flow)
        if channel.isolated is choice:
            channel.isolated = None

    def _share_waiting_rows(self, busy: ReplicaChannel) -> None:
        """If rows have been waiting at this replica while another has room, ask for half."""
        now = time.monotonic()
        if not busy.load.waiting:
            busy.waiting_since = None
        elif busy.waiting_since is None:
            busy.waiting_since = now
        elif now - busy.waiting_since > _MOVE_AFTER_SECONDS:
            busy.waiting_since = now
            alike = (one for one in self.channels if one.group is busy.group)
            free = (one for one in alike if not (one.draining or one.isolated or one.load.waiting))
            if any(one.rows < busy.load.running for one in free):
                busy.commands.append(GiveBack(ceil_div(busy.load.waiting, 2)))

    def _past_unreported(self, choice: Choice) -> int:
        return choice.length + self._policy.max_unreported + 1

    def _clear_survived_crashes(self) -> None:
        """Forget the crashes of the choices that have since got further."""
        for choice, history in list(self._crashes.items()):
            if choice.length < history.cleared_at:
                continue
            del self._crashes[choice]
            channel = self._channel_of.get(choice)
            if channel and channel.isolated is choice:
                channel.isolated = None
                if self._to_isolate:  # It makes way for the next. Its blocks stay in the cache.
                    self.remove(choice)
                    self._requeue([choice])

    def _count_crash(self, choice: Choice, channel: ReplicaChannel) -> bool:
        """Returns whether the choice may be tried again."""
        history = self._crashes.setdefault(choice, _CrashHistory())
        history.count += 1
        history.cleared_at = self._past_unreported(choice)
        if channel.isolated is choice:
            history.crashed_alone_on = channel.replica
        elif self._policy.max_retries:
            return True  # Any of its neighbours may have been the cause.
        return history.count <= self._policy.max_retries

    def _requeue(self, choices: list[Choice]) -> None:
        """Put them first, in this order."""
        isolate_from = max(self._policy.max_retries - 1, 1)
        for choice in reversed(choices):
            if choice.lacks_history:
                self._recalled.add(choice)
                choice.recall()
            elif self._crashes.get(choice, _CrashHistory()).count >= isolate_from:
                self._to_isolate[choice] = None
                self._to_isolate.move_to_end(choice, last=False)
            else:
                self._queue.put_first(choice)

    def _isolate_next(self, available: list[ReplicaChannel]) -> None:
        """Take one replica out of `available`, so that it empties. Then give it the choice."""
        for choice in self._to_isolate:
            if eligible := self._eligible(choice, available):
                channel = self._replica_for_isolation(choice, eligible)
                available.remove(channel)
                if not channel.rows:
                    del self._to_isolate[choice]
                    self._send(choice, channel)
                    channel.isolated = choice
                return

    def _replica_for_isolation(
        self, choice: Choice, eligible: list[ReplicaChannel]
    ) -> ReplicaChannel:
        """The one that will be empty soonest, but if possible not the one that it last crashed."""
        avoided = self._crashes.get(choice, _CrashHistory()).crashed_alone_on
        return min(eligible, key=lambda one: (one.replica == avoided, one.rows))

    def _eligible(self, choice: Choice, channels: Sequence[ReplicaChannel]) -> list[ReplicaChannel]:
        """A draining replica counts only for a pinned request whose kind has no other."""
        able = [channel for channel in channels if channel.can_run(choice)]
        staying = [channel for channel in able if not channel.draining]
        if staying or not choice.request.is_pinned:
            return staying
        return able

    def _next_assignment(
        self, channels: Sequence[ReplicaChannel]
    ) -> tuple[Choice, dict[ReplicaChannel, int]] | None:
        """The first choice that can go now, and the rows on each replica that it may go to."""
        for choice, queued in self._queue.heads():
            able = _in_fastest_group(self._eligible(choice, channels), queued)
            with_room = [one for one in able if one.rows < one.group.max_assigned]
            if not with_room:
                factor = self._overbooking(choice.request.flow)
                with_room = [one for one in able if one.rows < factor * one.group.max_assigned]
            others = [one for one in with_room if one is not self._given_back_by.get(choice)]
            if with_room:
                return choice, {one: one.rows for one in others or with_room}
        return None

    def _overbooking(self, flow: Flow) -> float:
        """A starved flow may go to a full replica, whose driver will make way for it.

        The last of that room is for callers with few rows. One caller could otherwise fill it, with
        calls that starve each other.
        """
        if not self._assigned_flows.is_starved(flow):
            return 1
        return 1.5 if self._assigned_flows.holds_a_turn(flow.caller) else 2

    def _send(self, choice: Choice, channel: ReplicaChannel) -> None:
        request = choice.request
        if request.fingerprint_by_kind and not request.is_pinned:
            request.pin(channel.group.kind)
            for sibling in reversed(request.choices):  # They move to the queue of that kind.
                if self._queue.discard(sibling):
                    self._queue.put_first(sibling)
        row = next(self._row_numbers)
        choice.sent_at = time.perf_counter()
        self._given_back_by.pop(choice, None)
        self._assigned_flows.add(request.flow)
        self._channel_of[choice] = channel
        channel.assigned[row] = choice
        admit = choice.start_on(row, channel.epoch)
        if admit.owner and choice in self._crashes:
            admit = replace(admit, owner=admit.owner._replace(is_suspect=True))
        channel.commands.append(admit)


def _in_fastest_group(channels: list[ReplicaChannel], queued: int) -> list[ReplicaChannel]:
    """Those of the group where one more choice would get its tokens soonest."""
    rows_by_group: dict[Group, list[int]] = {}
    for channel in channels:
        rows_by_group.setdefault(channel.group, []).append(channel.rows)
    if len(rows_by_group) <= 1:
        return channels

    def cost(group: Group) -> tuple[float, int]:
        rows = rows_by_group[group]
        return group.seconds_per_token(rows, queued), min(rows)

    fastest = min(rows_by_group, key=cost)
    return [channel for channel in channels if channel.group is fastest]
