"""Grammars' masks are made beside the forward pass, and a slow one holds up only its own rows.

A step waits only briefly for its masks. One that comes too late is `MASK_PENDING`, which a sampler
takes for the row's failure, so that no shard draws a token for it. The mask is finished in the
background, and the driver then runs the row's last token again. Timing thus decides when a row
draws, and never what.
"""

import itertools
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.results import Failure, GrammarFailure
from samplepool.workers.messages import MASK_PENDING
from samplepool.workers.step.priority import lower_priority

if TYPE_CHECKING:
    from samplepool.sampling.grammar.grammar import Grammar, GrammarPosition, GrammarState

# A step allows its masks this share of the forward pass's time, or else this many seconds.
_SHARE_OF_FORWARD = 1 / 8
_LEAST_PATIENCE = 0.005
_PATIENCE_ALONE = 0.05  # For a batch whose rows all have one grammar, so that no other row waits.
_PATIENCE_A_MASK = 0.00025  # On top of that. Most masks take a fraction of it.
_POLL_SECONDS = 0.001
# A grammar is slow while the time that it has taken beyond those allowances is over this.
_SLOW_DEBT = 0.05
_MOST_DEBT = 0.5  # So that it is soon quick again once its masks are.
_MOST_THREADS = 8  # Each takes the GIL between two masks, so more would gain nothing.


@dataclass(eq=False)
class _Job:
    position: "GrammarPosition"
    length: int
    is_draft: bool
    mask: Bitmask | Failure | None = None
    is_wanted: bool = True


@dataclass(eq=False)
class _MaskQueue:
    """One grammar's masks. Its rows share a lexer, so one thread makes them, one after another."""

    jobs: list[_Job] = field(default_factory=list)  # It is idle when there are none.
    is_late: bool = False  # No step waits for these jobs.
    started: float = 0.0  # Its thread's CPU time when that began on them.
    seconds: float = 0.0  # The CPU time that the latest jobs have taken.
    debt: float = 0.0

    @property
    def is_slow(self) -> bool:
        return self.debt > _SLOW_DEBT


class MaskScheduler:
    """For each step call `begin_step`, then `masks` on another thread, and `end_forward`."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0))
        self._changed = threading.Condition()  # It guards all of the state here.
        self._queues: WeakKeyDictionary[Grammar, _MaskQueue] = WeakKeyDictionary()
        self._latest: dict[GrammarState, _Job] = {}  # Each row's next mask, drafts aside.
        # Queues that wait for a thread. The one whose last masks were the quickest goes first.
        self._ready: PriorityQueue[tuple[float, int, _MaskQueue]] = PriorityQueue()
        self._running: dict[_MaskQueue, threading.Thread] = {}  # Those at full priority.
        self._arrivals = itertools.count()
        self._threads = 0
        self._most_threads = min(max(cores * 4 // 5, 1), _MOST_THREADS)
        self._slow_threads = ThreadPoolExecutor(
            max(cores // 4, 1), "samplepool-slow-masks", lower_priority
        )
        self._is_alone = False
        self._patience = _LEAST_PATIENCE
        self._forward_started = 0.0
        self._forward_ended: float | None = None

    def begin_step(self, is_alone: bool) -> None:
        """`is_alone` says that all the rows of the batch have the same grammar."""
        self._is_alone = is_alone
        self._forward_started = time.perf_counter()
        self._forward_ended = None

    def end_forward(self) -> None:
        with self._changed:
            self._forward_ended = time.perf_counter()
            least = _PATIENCE_ALONE if self._is_alone else _LEAST_PATIENCE
            forward_seconds = self._forward_ended - self._forward_started
            self._patience = max(forward_seconds * _SHARE_OF_FORWARD, least)
            self._changed.notify_all()

    def masks(self, positions: Sequence["GrammarPosition"]) -> list[Bitmask | Failure]:
        """The mask at each position, or `MASK_PENDING`."""
        with self._changed:
            started: list[_MaskQueue] = []
            jobs = [self._job_for(position, started) for position in positions]
            for queue in started:
                self._start(queue)
            self._wait_for(started, len(jobs))
            for queue in list(self._running):
                self._stop_waiting_for(queue)
            for job in jobs:
                job.is_wanted = not job.is_draft  # A row goes on without its drafts.
            return [MASK_PENDING if job.mask is None else job.mask for job in jobs]

    def is_ready(self, state: "GrammarState") -> bool:
        """Whether the mask that the row last asked for has been made."""
        job = self._latest.get(state)
        return job is None or job.mask is not None

    def wait_for_any(self, states: Sequence["GrammarState"], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: any(map(self.is_ready, states)), seconds)

    def forget(self, state: "GrammarState") -> None:
        """The row has left the batch."""
        if job := self._latest.pop(state, None):
            job.is_wanted = False

    # The step's side. These run under the lock.

    def _job_for(self, position: "GrammarPosition", started: list[_MaskQueue]) -> _Job:
        """An earlier step's job or a new one. A queue that was idle is added to `started`."""
        state, _, length, drafts = position
        latest = self._latest.get(state)
        if latest and latest.length == length and not drafts:
            return latest
        job = _Job(position=position, length=length, is_draft=bool(drafts))
        queue = self._queues.get(state.grammar) or self._queues.setdefault(
            state.grammar, _MaskQueue()
        )
        if job.is_draft and queue.is_slow:
            return job
        if not job.is_draft:
            self._latest[state] = job
        if not queue.jobs:
            started.append(queue)
        queue.jobs.append(job)
        return job

    def _start(self, queue: _MaskQueue) -> None:
        last_seconds = queue.seconds
        queue.seconds = 0.0
        queue.is_late = queue.is_slow
        if queue.is_slow:
            self._slow_threads.submit(self._run_slow, queue)
            return
        self._ready.put((last_seconds, next(self._arrivals), queue))
        if self._threads < self._most_threads:
            self._add_thread()

    def _add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._run_quick, name="samplepool-masks", daemon=True).start()

    def _wait_for(self, queues: list[_MaskQueue], num_masks: int) -> None:
        while any(queue.jobs and not queue.is_late for queue in queues):
            if self._forward_ended is None:
                self._changed.wait()
                continue
            allowed = self._patience + num_masks * _PATIENCE_A_MASK
            left = allowed - (time.perf_counter() - self._forward_ended)
            # CPU time counts too, so that a busy machine does not make a quick mask late.
            if left < 0 and sum(map(self._seconds_so_far, {*queues, *self._running})) > allowed:
                return
            self._changed.wait(max(left, _POLL_SECONDS))

    def _seconds_so_far(self, queue: _MaskQueue) -> float:
        thread = self._running.get(queue)
        if thread is None or thread.ident is None:
            return 0.0 if queue.is_late else queue.seconds
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) - queue.started

    def _stop_waiting_for(self, queue: _MaskQueue) -> None:
        """A mask cannot be interrupted, nor a priority raised again. So the thread is replaced."""
        lower_priority(self._running.pop(queue))
        queue.is_late = True
        self._threads -= 1
        self._add_thread()

    # The threads' side.

    def _run_quick(self) -> None:
        is_replaced = False
        while not is_replaced:
            *_, queue = self._ready.get()
            with self._changed:
                self._running[queue] = threading.current_thread()
                queue.started = time.thread_time()
            has_more = True
            while has_more:
                self._make_masks(queue)
                with self._changed:
                    is_replaced = queue not in self._running
                    has_more = self._drop_finished_jobs(queue)
                    if has_more and queue.is_slow:
                        queue.is_late = True
                        self._running.pop(queue, None)
                        self._slow_threads.submit(self._run_slow, queue)
                        has_more = False

    def _run_slow(self, queue: _MaskQueue) -> None:
        """One mask, and then behind the other queues, so that slow grammars take turns."""
        self._make_masks(queue)
        with self._changed:
            if self._drop_finished_jobs(queue):
                self._slow_threads.submit(self._run_slow, queue)

    def _make_masks(self, queue: _MaskQueue) -> None:
        """All of the queue's masks, or only as far as the first one that is late."""
        # Imported here so that only a process with a grammar loads llguidance.
        from samplepool.sampling.grammar.grammar import fill_masks

        jobs = [job for job in queue.jobs if job.is_wanted]
        if not jobs:
            return
        jobs[0].position[0].grammar.is_slow = queue.is_slow
        started = time.thread_time()
        made = 0
        try:
            for mask in fill_masks([job.position for job in jobs]):
                jobs[made].mask = mask
                made += 1
                if queue.is_late:
                    break
        except BaseException as error:  # A panic in llguidance is not an Exception.
            jobs[made].mask = GrammarFailure(f"the grammar failed: {error!r}")
        seconds = time.thread_time() - started
        queue.seconds += seconds
        # A step's patience is for all of the queue's masks together.
        allowed = made * (self._patience / len(jobs) + _PATIENCE_A_MASK)
        queue.debt = min(max(queue.debt + seconds - allowed, 0.0), _MOST_DEBT)

    def _drop_finished_jobs(self, queue: _MaskQueue) -> bool:
        """Returns whether any are left."""
        queue.jobs = [job for job in queue.jobs if job.is_wanted and job.mask is None]
        if not queue.jobs:
            self._running.pop(queue, None)
        self._changed.notify_all()
        return bool(queue.jobs)
