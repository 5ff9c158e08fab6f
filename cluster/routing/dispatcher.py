"""Where each unfinished choice is: in a queue, or on a replica. No Ray and no threads.

A crash is a strike against every choice that was there. Strikes are wiped once a choice gets past
the place where it was, which one that causes the crash never does. With several strikes it has to
do that alone on a replica, so only a choice that crashes by itself is ever failed.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samplepool.cluster.messages import Admit, Load, Release
from samplepool.cluster.requests.state import Choice, Record
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.routing.router import Router, prefix_keys
from samplepool.cluster.routing.wait_queue import Backlog, Queue


class Policy(NamedTuple):
    max_queued: int
    max_retries: int
    unreported: int  # The most tokens of a row that a replica may have drawn and not reported.


@dataclass(eq=False)
class Lane:
    """One life of a replica. Its epoch is never used again."""

    replica: int
    group: Group
    epoch: int
    sent: dict[int, Choice] = field(default_factory=dict)  # by row
    outbox: list[Admit | Release] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    draining: bool = False
    on_trial: Choice | None = None

    def suits(self, choice: Choice) -> bool:
        return choice.record.kinds is None or self.group.kind in choice.record.kinds


@dataclass
class _Strikes:
    count: int = 0
    wiped_at: int = 0  # The length of output that shows the choice to be harmless.
    tried_on: int | None = None  # The replica that it last crashed alone, which may be the bad one.


class Loss(NamedTuple):
    victims: list[Choice]
    accused: list[Choice]  # They are out of retries, and wait to hear whether the node was lost.


class Dispatcher:
    def __init__(self, policy: Policy) -> None:
        self.lanes: list[Lane] = []
        self._policy = policy
        self._router = Router[Lane]()
        self._epochs, self._rows = itertools.count(), itertools.count()
        self._backlog, self._suspects = Backlog(policy.max_queued), Queue()
        self._lane_of: dict[Choice, Lane] = {}
        self._strikes: dict[Choice, _Strikes] = {}

    @property
    def queued(self) -> int:
        return len(self._backlog) + len(self._suspects)

    def enqueue(self, records: Iterable[Record], wait: bool) -> None:
        self._backlog.add([choice for record in records for choice in record.choices], wait)

    def open_lane(self, replica: int, group: Group, cache_tokens: int) -> Lane:
        self.lanes.append(Lane(replica, group, next(self._epochs)))
        self._router.add(self.lanes[-1], cache_tokens)
        return self.lanes[-1]

    def assign(self) -> bool:
        """Move what can go into the lanes' outboxes. Returns whether anything moved."""
        lanes, placed = [lane for lane in self.lanes if not lane.on_trial], len(self._lane_of)
        if self._suspects and len(lanes) == len(self.lanes):
            self._try_a_suspect(lanes)
        record, keys = None, []
        while found := self._next_move(lanes):
            choice, rows = found
            if choice.record is not record:
                record, keys = choice.record, prefix_keys(choice.record.prompt_token_ids)
            self._backlog.discard(choice)
            self._send(choice, self._router.choose(keys, rows))
            for group in {x.group for x in lanes} - {x.group for x in lanes if x.sent}:
                group.pace.note_passed_over()
        return len(self._lane_of) > placed

    def owes(self, lane: Lane) -> bool:
        """Whether a draining lane is the last that can finish a request which has begun."""
        waiting = [*self._suspects, *(choice for choice, _ in self._backlog.heads())]
        return any(lane in self._open_to(choice, self.lanes) for choice in waiting)

    def note_progress(self) -> None:
        """Wipe the strikes of the choices that have got far enough."""
        for choice in [c for c, s in self._strikes.items() if len(c.token_ids) >= s.wiped_at]:
            del self._strikes[choice]
            if (lane := self._lane_of.get(choice)) and lane.on_trial is choice:
                lane.on_trial = None
                if self._suspects:  # It makes way for the next. Its blocks stay in the cache.
                    self.remove(choice)
                    self._requeue([choice])

    def remove(self, choice: Choice) -> None:
        self._strikes.pop(choice, None)
        if lane := self._lane_of.pop(choice, None):
            del lane.sent[choice.row]
            lane.outbox.append(Release(choice.row))
            lane.on_trial = None if lane.on_trial is choice else lane.on_trial
        else:
            self._backlog.discard(choice)
            self._suspects.pop(choice, None)

    def close_lane(self, lane: Lane) -> Loss:
        """Its choices go back to the head of the queue at once, before the cause is known."""
        self.lanes.remove(lane)
        self._router.remove(lane)
        victims, accused = list(lane.sent.values()), []
        for choice in victims:
            del self._lane_of[choice]
            choice.record.unbind()
            strikes = self._strikes.setdefault(choice, _Strikes())
            strikes.count += 1
            strikes.wiped_at = len(choice.token_ids) + self._policy.unreported + 1
            strikes.tried_on = lane.replica if lane.on_trial is choice else strikes.tried_on
            tried = lane.on_trial is choice or not self._policy.max_retries
            if tried and strikes.count > self._policy.max_retries:
                accused.append(choice)
        self._requeue(sorted({*victims} - {*accused}, key=lambda choice: choice.row))
        return Loss(victims, accused)

    def forgive(self, loss: Loss) -> None:
        """The node was lost, which is no request's fault."""
        for choice in loss.victims:
            if choice in self._strikes:
                self._strikes[choice].count -= 1
        waiting = [choice for choice in loss.victims if choice in self._suspects] + loss.accused
        for choice in waiting:
            self._suspects.pop(choice, None)
        self._requeue([choice for choice in waiting if not choice.finish_reason])

    def _open_to(self, choice: Choice, lanes: Sequence[Lane]) -> list[Lane]:
        suited = [lane for lane in lanes if lane.suits(choice)]
        staying = [lane for lane in suited if not lane.draining]
        return staying or (suited if choice.record.bound else [])

    def _try_a_suspect(self, lanes: list[Lane]) -> None:
        for suspect in self._suspects:
            if courts := self._open_to(suspect, lanes):
                shunned = self._strikes.get(suspect, _Strikes()).tried_on
                court = min(courts, key=lambda lane: (lane.replica == shunned, len(lane.sent)))
                lanes.remove(court)  # It takes nothing new, and so it empties.
                if not court.sent:
                    del self._suspects[suspect]
                    self._send(suspect, court)
                    court.on_trial = suspect
                return

    def _next_move(self, lanes: Sequence[Lane]) -> tuple[Choice, dict[Lane, int]] | None:
        """The oldest choice that should go now, and the rows on each lane that it may go to."""
        for choice, in_line in self._backlog.heads():
            suited = self._open_to(choice, lanes)
            groups = {lane.group: None for lane in suited}
            if len(groups) > 1:
                rows_of = {x: [len(y.sent) for y in suited if y.group is x] for x in groups}
                best = min(groups, key=lambda group: group.delay(rows_of[group], in_line))
                suited = [lane for lane in suited if lane.group is best]
            if rows := {x: len(x.sent) for x in suited if len(x.sent) < x.group.window}:
                return choice, rows
        return None

    def _requeue(self, choices: list[Choice]) -> None:
        for choice in reversed(choices):
            strikes = self._strikes.get(choice, _Strikes()).count
            if strikes >= max(self._policy.max_retries - 1, 1):
                self._suspects[choice] = None
                self._suspects.move_to_end(choice, last=False)
            else:
                self._backlog.put_first(choice)

    def _send(self, choice: Choice, lane: Lane) -> None:
        record, row = choice.record, next(self._rows)
        if record.offers and not record.bound:
            record.bind(lane.group.kind)
            for sibling in reversed(record.choices):  # They move to the line of that kind.
                if self._backlog.discard(sibling):
                    self._backlog.put_first(sibling)
        choice.sent_at, lane.sent[row], self._lane_of[choice] = time.perf_counter(), choice, lane
        lane.outbox.append(choice.admit(row, lane.epoch))
