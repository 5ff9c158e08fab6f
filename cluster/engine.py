"""The pool's one thread: it feeds requests to the replica and their tokens to the records."""

import itertools
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from samplepool.cluster.errors import PoolError
from samplepool.cluster.messages import Admit, Load, Progress, Release, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import RequestError
from samplepool.cluster.records import Choice, Record

logger = logging.getLogger("samplepool")

_HEARTBEAT_SECONDS = 1.0  # How often an idle pool checks on its workers.
_CLOSED = RequestError("pool_closed", "the pool is closed", retryable=False)


class Replica(Protocol):
    def step(self, commands: Sequence[Admit | Release]) -> Report: ...

    def close(self) -> None:
        """Release everything. A `step` that is under way then raises."""


class Engine:
    def __init__(self, replica: Replica, metrics: Metrics, window: int) -> None:
        """At most `window` choices are with the driver. The rest wait here, more cheaply."""
        self.failure: RequestError | None = None
        self._replica = replica
        self._metrics = metrics
        self._window = window
        self._epoch = 0
        self._load = Load()
        self._lock = threading.Condition()
        self._records: dict[str, list[Record]] = {}  # The unfinished ones, by request id.
        self._backlog: OrderedDict[Choice, None] = OrderedDict()
        self._sent: dict[int, Choice] = {}  # by row
        self._releases: list[Release] = []
        self._abandoned: deque[Record] = deque()
        self._rows = itertools.count()
        metrics.healthy.set(1)
        self._thread = threading.Thread(target=self._run, name="samplepool-engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        with self._lock:
            return replace(self._load, waiting=self._load.waiting + len(self._backlog))

    def submit(self, records: Iterable[Record]) -> None:
        with self._lock:
            if self.failure:
                raise PoolError(self.failure.message)
            for record in records:
                self._records.setdefault(record.request_id, []).append(record)
                self._backlog.update(dict.fromkeys(record.choices))
            self._lock.notify()

    def abort(self, request_id: str) -> bool:
        with self._lock:
            records = list(self._records.get(request_id, ()))
            for record in records:
                self._end(record, "abort")
            return bool(records)

    def abandon(self, records: Iterable[Record]) -> None:
        """Abort these before the next step.

        It only takes a note, because the garbage collector may close a forgotten stream on any
        thread, even on the engine's own in the middle of an update.
        """
        self._abandoned.extend([record for record in records if record.unfinished])

    def close(self) -> None:
        self._shut_down(_CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        busy = False
        try:
            while (commands := self._next_commands(busy)) is not None:
                report = self._replica.step(commands)
                with self._lock:
                    if not self.failure:
                        self._absorb(report)
                busy = report.busy
        except BaseException as error:  # Whatever happened, no caller may be left waiting.
            expected = isinstance(error, PoolError)
            if not self.failure:
                logger.error("The pool has failed: %s", error, exc_info=not expected)
            message = str(error) if expected else repr(error)
            self._shut_down(RequestError("worker_died", message, retryable=True))

    def _next_commands(self, busy: bool) -> list[Admit | Release] | None:
        with self._lock:
            if not (busy or self._backlog or self.failure):
                self._lock.wait(_HEARTBEAT_SECONDS)
            if self.failure:
                return None
            while self._abandoned:
                record = self._abandoned.popleft()
                if record in self._records.get(record.request_id, ()):
                    self._end(record, "abort")
            commands: list[Admit | Release] = [*self._releases]
            self._releases.clear()
            while self._backlog and len(self._sent) < self._window:
                choice, row = self._backlog.popitem(last=False)[0], next(self._rows)
                choice.sent_at, self._sent[row] = time.perf_counter(), choice
                commands.append(choice.admit(row, self._epoch))
            return commands

    def _absorb(self, report: Report) -> None:
        now, self._load = time.perf_counter(), report.load
        self._metrics.observe_step(report.seconds)
        self._metrics.observe_load(report.load, len(self._backlog))
        for row, waited in report.waited.items():
            if (choice := self._sent.get(row)) and choice.record.queue_time is None:
                choice.record.queue_time = choice.sent_at - choice.record.arrived + waited
                self._metrics.queue_time.observe(choice.record.queue_time)
        for progress in report.progress:
            if (choice := self._sent.get(progress.row)) and report.epoch == choice.epoch:
                self._advance(choice, report.epoch, progress, now)

    def _advance(self, choice: Choice, epoch: int, progress: Progress, now: float) -> None:
        record = choice.record
        if count := choice.accept(epoch, progress):
            self._count_tokens(choice, count, now)
        elif choice.finish_reason and not choice.index:  # It only scored its prompt.
            self._metrics.prompt_tokens.inc(len(record.prompt_token_ids))
        if (failure := progress.error) and not choice.finish_reason:
            logger.warning("Request %r failed: %r", record.request_id, str(failure))
            if not record.error:
                self._metrics.count_failure(failure.code)
            choice.fail(RequestError(failure.code, str(failure), retryable=False))
        if count or choice.finish_reason:
            self._publish(record, [choice])

    def _count_tokens(self, choice: Choice, count: int, now: float) -> None:
        record, metrics = choice.record, self._metrics
        metrics.generation_tokens.inc(count)
        if record.first_token_at is None:
            record.first_token_at = now
            metrics.ttft.observe(now - record.arrived)
            metrics.prompt_tokens.inc(len(record.prompt_token_ids))
        if len(choice.token_ids) == count:
            choice.first_token_at = now
        else:
            metrics.inter_token.observe(now - choice.last_token_at)
            if choice.finish_reason:
                elapsed = now - choice.first_token_at
                metrics.per_token.observe(elapsed / (len(choice.token_ids) - 1))
        choice.last_token_at = now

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
                self._retire(choice, choice.finish_reason)
        if not record.unfinished:
            record.finished_at = time.perf_counter()
            self._metrics.latency.observe(record.finished_at - record.arrived)
            self._records[record.request_id].remove(record)
            if not self._records[record.request_id]:
                del self._records[record.request_id]
        if record.streaming or not record.unfinished:
            record.listener(record.output(changed if record.streaming else record.choices))

    def _retire(self, choice: Choice, reason: str) -> None:
        choice.record.unfinished -= 1
        self._backlog.pop(choice, None)
        if choice.row is not None:
            del self._sent[choice.row]
            self._releases.append(Release(choice.row))
        if reason != "error":
            self._metrics.count_success(reason)

    def _shut_down(self, failure: RequestError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            self._load = replace(self._load, running=0, waiting=0, blocks_in_use=0)
            self._metrics.observe_load(self._load, 0)
            self._metrics.healthy.set(0)
            for record in [record for records in self._records.values() for record in records]:
                self._end(record, "error", failure)
            self._lock.notify()
        self._replica.close()
