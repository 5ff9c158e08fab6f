"""Where each unfinished choice is: in a queue, or on a replica. No Ray and no threads.

A crash is a strike against every choice that was there. Strikes are wiped once a choice gets past
the place where it was, which one that causes the crash never does. With several strikes it has to
do that alone on a replica, so only a choice that crashes by itself is ever failed.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from samplepool.cluster.errors import PoolBusyError
from samplepool.cluster.messages import Admit, Load, Release
from samplepool.cluster.records import Choice, Record
from samplepool.cluster.router import Router, prefix_keys

Queue = OrderedDict[Choice, None]


class Policy(NamedTuple):
    window: int  # The most choices with one driver. The rest wait here, free to go to any replica.
    max_queued: int
    max_retries: int
    unreported: int  # The most tokens of a row that a replica may have drawn and not reported.


@dataclass(eq=False)
class Lane:
    """One life of a replica. Its epoch is never used again."""

    replica: int
    epoch: int
    sent: dict[int, Choice] = field(default_factory=dict)  # by row
    outbox: list[Admit | Release] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    draining: bool = False
    on_trial: Choice | None = None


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
        self._queue, self._suspects = Queue(), Queue()
        self._patient = Queue()  # Choices whose callers wait for room in the queue.
        self._lane_of: dict[Choice, Lane] = {}
        self._strikes: dict[Choice, _Strikes] = {}

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._patient) + len(self._suspects)

    def enqueue(self, records: Iterable[Record], wait: bool) -> None:
        choices = dict.fromkeys(choice for record in records for choice in record.choices)
        if wait:
            self._patient.update(choices)
        elif self._queue and len(self._queue) + len(choices) > self._policy.max_queued:
            limit = f"max_queued_requests is {self._policy.max_queued}"
            raise PoolBusyError(f"the pool is busy: {len(self._queue)} are waiting, and {limit}")
        else:
            self._let_in()
            self._queue.update(choices)

    def open_lane(self, replica: int, cache_tokens: int) -> Lane:
        self.lanes.append(Lane(replica, next(self._epochs)))
        self._router.add(self.lanes[-1], cache_tokens)
        return self.lanes[-1]

    def assign(self) -> bool:
        """Move what can go into the lanes' outboxes. Returns whether anything moved."""
        lanes, placed = (
            [x for x in self.lanes if not (x.draining or x.on_trial)],
            len(self._lane_of),
        )
        if self._suspects and lanes and not any(lane.on_trial for lane in self.lanes):
            shunned = self._strikes.get(next(iter(self._suspects)), _Strikes()).tried_on
            court = min(lanes, key=lambda lane: (lane.replica == shunned, len(lane.sent)))
            lanes.remove(court)  # It takes nothing new, and so it empties.
            if not court.sent:
                court.on_trial = self._suspects.popitem(last=False)[0]
                self._send(court.on_trial, court)
        rows = {lane: len(lane.sent) for lane in lanes if len(lane.sent) < self._policy.window}
        record, keys = None, []
        while rows and (self._queue or self._let_in()):
            choice = self._queue.popitem(last=False)[0]
            if choice.record is not record:
                record, keys = choice.record, prefix_keys(choice.record.prompt_token_ids)
            lane = self._router.choose(keys, rows)
            self._send(choice, lane)
            rows[lane] += 1
            if rows[lane] == self._policy.window:
                del rows[lane]
        return len(self._lane_of) > placed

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
            for queue in (self._queue, self._patient, self._suspects):
                queue.pop(choice, None)

    def close_lane(self, lane: Lane) -> Loss:
        """Its choices go back to the head of the queue at once, before the cause is known."""
        self.lanes.remove(lane)
        self._router.remove(lane)
        victims, accused = list(lane.sent.values()), []
        for choice in victims:
            del self._lane_of[choice]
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

    def _let_in(self) -> bool:
        """Callers that can wait fill only half of the queue, which leaves room for the others."""
        while self._patient and len(self._queue) < max(self._policy.max_queued // 2, 1):
            self._queue[self._patient.popitem(last=False)[0]] = None
        return bool(self._queue)

    def _requeue(self, choices: list[Choice]) -> None:
        for choice in reversed(choices):
            strikes = self._strikes.get(choice, _Strikes()).count
            suspect = strikes >= max(self._policy.max_retries - 1, 1)
            queue = self._suspects if suspect else self._queue
            queue[choice] = None
            queue.move_to_end(choice, last=False)

    def _send(self, choice: Choice, lane: Lane) -> None:
        row = next(self._rows)
        choice.sent_at, lane.sent[row], self._lane_of[choice] = time.perf_counter(), choice, lane
        lane.outbox.append(choice.admit(row, lane.epoch))
