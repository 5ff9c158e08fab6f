"""The pool's front end. Each replica's thread comes here for commands, and brings back tokens."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import chain

from samplepool.cluster.errors import PoolBusyError, PoolError
from samplepool.cluster.messages import Admit, Progress, Release, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.requests.state import Choice, Record
from samplepool.cluster.routing.dispatcher import Dispatcher, Lane, Loss, Policy
from samplepool.cluster.routing.groups import Group

logger = logging.getLogger("samplepool")

CLOSED = RequestError("pool_closed", "the pool is closed", retryable=False)
_IDLE_SECONDS = 1.0  # How often an idle replica is checked on.


class Engine:
    def __init__(self, metrics: Metrics, policy: Policy) -> None:
        self.failure: RequestError | None = None
        self._metrics = metrics
        self._lock = threading.Condition()
        self._dispatcher = Dispatcher(policy)
        self._records: dict[str, list[Record]] = {}  # The unfinished ones, by request id.
        self._lost_kinds = frozenset[str]()
        self._abandoned: deque[Record] = deque()
        self._gaps = Counter[float]()  # Between tokens. Most rows of a step have the same one.
        metrics.waiting.set_function(lambda: self.waiting)
        metrics.oldest_age.set_function(self._oldest_age)

    @property
    def waiting(self) -> int:
        with self._lock:
            self._end_abandoned()
            dispatcher = self._dispatcher
            return dispatcher.queued + sum(lane.load.waiting for lane in dispatcher.lanes)

    def submit(self, records: Sequence[Record], wait: bool = True) -> None:
        """Without `wait`, a full queue refuses them."""
        with self._lock:
            if self.failure:
                raise PoolError(self.failure.message)
            self._end_abandoned()
            try:
                self._dispatcher.enqueue(records, wait)
            except PoolBusyError:
                self._metrics.count_refusal("queue_full")
                raise
            for record in records:
                self._records.setdefault(record.request_id, []).append(record)
            self._fail_stranded(records)
            self._lock.notify_all()

    def abort(self, request_id: str) -> bool:
        with self._lock:
            records = list(self._records.get(request_id, ()))
            for record in records:
                self._end(record, "abort")
            return bool(records)

    def abandon(self, records: Iterable[Record]) -> None:
        """Abort these before the next step.

        It only takes a note, because the garbage collector may close a forgotten stream on any
        thread, even on a replica's own in the middle of an update.
        """
        self._abandoned.extend([record for record in records if record.unfinished])

    def shut_down(self, failure: RequestError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            for record in [record for records in self._records.values() for record in records]:
                self._end(record, "error", failure)
            self._lock.notify_all()

    def open_lane(
        self, replica: int, group: Group, cache_tokens: int, timings: Iterable[tuple[int, float]]
    ) -> Lane:
        with self._lock:
            for tokens, seconds in timings:
                group.pace.observe(tokens, seconds)
            return self._dispatcher.open_lane(replica, group, cache_tokens)

    def lose_kinds(self, kinds: frozenset[str]) -> None:
        """These have no replica, running or on its way. Requests that need one of them fail."""
        with self._lock:
            if kinds != self._lost_kinds:
                self._lost_kinds = kinds
                self._fail_stranded([*chain.from_iterable(self._records.values())])

    def drain(self, lane: Lane) -> None:
        with self._lock:
            lane.draining = True
            self._lock.notify_all()

    def commands(self, lane: Lane, busy: bool) -> list[Admit | Release] | None:
        """What the lane's driver has to hear next, or None if it has no more to do, ever."""
        with self._lock:
            deadline = time.monotonic() + _IDLE_SECONDS
            while not self.failure and (
                lane.sent or not lane.draining or self._dispatcher.owes(lane)
            ):
                self._end_abandoned()
                if self._dispatcher.assign():
                    self._lock.notify_all()
                if busy or lane.outbox or not self._lock.wait(deadline - time.monotonic()):
                    commands, lane.outbox = lane.outbox, []
                    return commands
            return None

    def absorb(self, lane: Lane, report: Report) -> None:
        with self._lock:
            now, lane.load, tokens = time.perf_counter(), report.load, 0
            if report.tokens and report.seconds:
                lane.group.pace.observe(report.tokens, sum(report.seconds.values()))
            for row, waited in report.waited.items():
                if (choice := lane.sent.get(row)) and choice.record.queue_time is None:
                    choice.record.queue_time = choice.sent_at - choice.record.arrived + waited
                    self._metrics.queue_time.observe(choice.record.queue_time)
            news: list[tuple[Choice, Progress]] = []
            for progress in report.progress:
                if (choice := lane.sent.get(progress.row)) and report.epoch == choice.epoch:
                    tokens += (count := choice.accept(report.epoch, progress))
                    if count:
                        self._time_tokens(choice, count, now)
                    if (
                        choice.finish_reason
                        or progress.error
                        or (count and choice.record.streaming)
                    ):
                        news.append((choice, progress))
            # The counters come first, so that whoever has a result finds it counted.
            self._metrics.generation_tokens.inc(tokens)
            self._metrics.inter_token.observe_all(self._gaps)
            self._gaps.clear()
            for choice, progress in news:
                self._announce(choice, progress)
            self._dispatcher.note_progress()

    def close_lane(self, lane: Lane) -> Loss:
        with self._lock:
            loss = self._dispatcher.close_lane(lane)
            self._metrics.migrations.inc(len(loss.victims))
            self._lock.notify_all()
            return loss

    def judge(self, loss: Loss, cause: str, node_lost: bool) -> None:
        with self._lock:
            if node_lost:
                self._dispatcher.forgive(loss)
                self._lock.notify_all()
                return
            for record in {
                choice.record: None for choice in loss.accused if not choice.finish_reason
            }:
                message = f"its workers keep dying, and it has no retries left: {cause}"
                logger.warning("Request %r failed: %r", record.request_id, message)
                self._end(record, "error", RequestError("worker_died", message, retryable=False))

    def _oldest_age(self) -> float:
        with self._lock:
            self._end_abandoned()
            now, unfinished = time.perf_counter(), chain.from_iterable(self._records.values())
            return now - min((x.arrived for x in unfinished if x.queue_time is None), default=now)

    def _announce(self, choice: Choice, progress: Progress) -> None:
        record = choice.record
        if choice.finish_reason and not (choice.token_ids or choice.index):  # It only scored.
            self._metrics.prompt_tokens.inc(len(record.prompt_token_ids))
        if (failure := progress.error) and not choice.finish_reason:
            logger.warning("Request %r failed: %r", record.request_id, str(failure))
            if not record.error:
                self._metrics.count_failure(failure.code)
            choice.fail(RequestError(failure.code, str(failure), retryable=False))
        self._publish(record, [choice])

    def _time_tokens(self, choice: Choice, count: int, now: float) -> None:
        if len(choice.token_ids) > count:
            self._gaps[now - choice.last_token_at] += 1
            if choice.finish_reason:
                elapsed = now - choice.first_token_at
                self._metrics.per_token.observe(elapsed / (len(choice.token_ids) - 1))
        else:
            choice.first_token_at, record = now, choice.record
            if record.first_token_at is None:
                record.first_token_at = now
                self._metrics.ttft.observe(now - record.arrived)
                self._metrics.prompt_tokens.inc(len(record.prompt_token_ids))
        choice.last_token_at = now

    def _fail_stranded(self, records: Sequence[Record]) -> None:
        for record in records if self._lost_kinds else ():
            if record.kinds and record.kinds <= self._lost_kinds:
                message = (
                    f"the pool has no replica left that is {' or '.join(sorted(record.kinds))}"
                )
                logger.warning("Request %r failed: %r", record.request_id, message)
                self._end(record, "error", RequestError("no_replica", message, retryable=True))

    def _end_abandoned(self) -> None:
        while self._abandoned:
            record = self._abandoned.popleft()
            if record in self._records.get(record.request_id, ()):
                self._end(record, "abort")

    def _end(self, record: Record, reason: str, error: RequestError | None = None) -> None:
        """Cut short every choice that is still going."""
        record.error = error or record.error
        going = [choice for choice in record.choices if not choice.finish_reason]
        for choice in going:
            choice.finish(reason)
        if error:
            self._metrics.count_failure(error.code)
        self._publish(record, going)

    def _publish(self, record: Record, changed: list[Choice]) -> None:
        for choice in changed:
            if choice.finish_reason:
                record.unfinished -= 1
                self._dispatcher.remove(choice)
                if choice.finish_reason != "error":
                    self._metrics.count_success(choice.finish_reason)
        if not record.unfinished:
            record.finished_at = time.perf_counter()
            self._metrics.latency.observe(record.finished_at - record.arrived)
            self._records[record.request_id].remove(record)
            if not self._records[record.request_id]:
                del self._records[record.request_id]
        if record.streaming or not record.unfinished:
            record.listener(record.output(changed if record.streaming else record.choices))
