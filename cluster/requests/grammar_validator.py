"""Try each new grammar in a process that can be lost.

A grammar within every size limit can still overflow llguidance's stack, or keep it busy for
minutes. In the pool's process or a shard's, that would end everyone's requests.

Nothing shows beforehand which grammars are slow. So each is first given a little time, and starts
again with more if that was too little. Each allowance has its own queue and workers, so a quick
grammar never waits for a long trial.
"""

import functools
import hashlib
import importlib.metadata
import os
import pickle
import signal
import threading
from collections import OrderedDict
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from samplepool.cluster.errors import AdmissionCancelledError, PoolError
from samplepool.cluster.requests.grammar_workers import (
    POLL_SECONDS,
    ForkServer,
    TrialWorker,
    WorkerDiedError,
)
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.vocabulary import Vocabulary

CPU_SECONDS = 5
_SHORTER_TRIALS = (0.05, 0.5)  # In seconds of CPU time.
_NICENESS_A_LEVEL = 5  # The longer a trial, the more it gives way to the shards.
_CORES_A_WORKER = 8  # For each level.
_MOST_WORKERS = 4
_IDLE_SECONDS = 1  # An idle worker is kept this long, and with it the memory that it has used.
_KEPT_VERDICTS = 4096


@functools.cache
def grammar_library() -> str:
    """The library and its version, as a fingerprint spells them."""
    return f"llguidance{importlib.metadata.version('llguidance')}"


@dataclass(eq=False)
class _Trial:
    key: bytes
    spec: bytes
    callers: int = 0
    problem: Future[str | None] = field(default_factory=Future)

    def is_wanted(self) -> bool:
        return self.callers > 0


@dataclass(eq=False)
class _Level:
    """The trials that wait for one allowance of time."""

    cpu_seconds: float
    niceness: int
    waiting: OrderedDict[bytes, _Trial] = field(default_factory=OrderedDict)
    threads: int = 0  # Each has a worker.
    took_newest: bool = False

    def take(self) -> _Trial:
        """The newest and the oldest by turns, so a crowd neither blocks a newcomer nor starves."""
        self.took_newest = not self.took_newest
        return self.waiting.popitem(last=self.took_newest)[1]


class GrammarValidator:
    """Runs the trials, and keeps the latest verdicts. Callers with one grammar share its trial."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._changed = threading.Condition()  # It guards all of the state here.
        self._verdicts: OrderedDict[bytes, str | None] = OrderedDict()
        self._trials: dict[bytes, _Trial] = {}
        self._levels = [
            _Level(cpu_seconds=seconds, niceness=index * _NICENESS_A_LEVEL)
            for index, seconds in enumerate((*_SHORTER_TRIALS, CPU_SECONDS))
        ]
        cores = os.cpu_count() or 1
        self._workers_a_level = min(max(cores // _CORES_A_WORKER, 1), _MOST_WORKERS)
        self._server: ForkServer | None = None
        self._closed = False

    def check(
        self,
        spec: StructuredOutputsParams,
        choices: int = 1,
        cancelled: threading.Event | None = None,
    ) -> None:
        """Wait for the grammar's verdict, which is the same for any number of `choices`.

        Raises:
            InvalidParameterError: If the grammar is unusable.
            AdmissionCancelledError: Soon after `cancelled` is set.
            PoolError: If something other than the grammar ends its trial.
        """
        self._vocabulary.require_grammars()
        if problem := self._problem_with(spec, cancelled or threading.Event()):
            raise InvalidParameterError("structured_outputs", problem)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._server:
            self._server.close()

    # The callers' side.

    def _problem_with(
        self, spec: StructuredOutputsParams, cancelled: threading.Event
    ) -> str | None:
        key = hashlib.sha256(spec.model_dump_json().encode()).digest()
        with self._changed:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
                return self._verdicts[key]
            if cancelled.is_set():
                raise AdmissionCancelledError
            if key not in self._trials:
                self._trials[key] = _Trial(key, pickle.dumps(spec))
                self._enqueue(self._trials[key], self._levels[0])
            trial = self._trials[key]
            trial.callers += 1
        try:
            while not wait([trial.problem], POLL_SECONDS).done:
                if cancelled.is_set():
                    raise AdmissionCancelledError
            return trial.problem.result()
        finally:
            self._leave(trial)

    def _leave(self, trial: _Trial) -> None:
        """A trial ends with its last caller. Whoever comes later starts a new one."""
        with self._changed:
            trial.callers -= 1
            if not trial.callers:
                del self._trials[trial.key]
                for level in self._levels:
                    level.waiting.pop(trial.key, None)

    def _enqueue(self, trial: _Trial, level: _Level) -> None:
        level.waiting[trial.key] = trial
        self._changed.notify_all()
        if level.threads < self._workers_a_level:
            level.threads += 1
            name = "samplepool-grammar-trials"
            threading.Thread(target=self._run, args=[level], name=name, daemon=True).start()

    # The threads' side.

    def _run(self, level: _Level) -> None:
        worker: TrialWorker | None = None
        while trial := self._next_trial(level):
            try:
                if worker and not worker.is_alive:
                    worker.stop()
                    worker = None
                worker = worker or TrialWorker(self._live_server(), level.niceness)
                problem = worker.try_grammar(trial.spec, level.cpu_seconds, trial.is_wanted)
                self._decide(trial, problem)
            except WorkerDiedError as death:
                self._after_death(trial, level, death.status)
            except Exception as error:
                trial.problem.set_exception(error)
                if worker:
                    worker.stop()
        if worker:
            worker.stop()

    def _next_trial(self, level: _Level) -> _Trial | None:
        """None tells an idle thread to end."""
        with self._changed:
            self._changed.wait_for(lambda: level.waiting or self._closed, _IDLE_SECONDS)
            if level.waiting:
                return level.take()
            level.threads -= 1
            return None

    def _live_server(self) -> ForkServer:
        with self._changed:
            if self._closed:
                raise PoolError("the pool is closed")
            if not (self._server and self._server.is_alive):
                self._server = ForkServer(self._vocabulary)
            return self._server

    def _after_death(self, trial: _Trial, level: _Level, status: int) -> None:
        if status == -signal.SIGPROF and level is not self._levels[-1]:
            with self._changed:
                if trial.is_wanted():
                    self._enqueue(trial, self._levels[self._levels.index(level) + 1])
        elif status == -signal.SIGPROF:
            self._decide(trial, f"is too complex: compiling it takes more than {CPU_SECONDS} s")
        elif -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            cause = "its definitions chain too deeply, or need too much memory"
            self._decide(trial, f"is too complex: {cause}")
        else:
            problem = f"the process that checks grammars ended with status {status}"
            trial.problem.set_exception(PoolError(problem))

    def _decide(self, trial: _Trial, problem: str | None) -> None:
        with self._changed:
            self._verdicts[trial.key] = problem
            if len(self._verdicts) > _KEPT_VERDICTS:
                self._verdicts.popitem(last=False)
        trial.problem.set_result(problem)
