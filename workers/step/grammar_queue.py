"""Grammars compile beside the steps, so that a slow one holds up only its own rows."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from weakref import WeakValueDictionary

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Failure, GrammarFailure
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import Step

_THREADS = 16
_IDLE_WAIT = 0.02  # Seconds. A new request waits at most this long behind an empty step.


class GrammarQueue:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "samplepool-grammar")
        # A row's future keeps its grammar in the compiler's cache, across preemption too.
        self._held: dict[int, Future[object]] = {}
        self._not_joined: dict[int, Future[object]] = {}
        self._by_spec: WeakValueDictionary[str, Future[object]] = WeakValueDictionary()
        with contextlib.suppress(InvalidParameterError):  # Then the pool refuses every grammar.
            _ = vocabulary.grammars  # Built later, it would stop the steps meanwhile.

    def apply(self, step: Step) -> None:
        for row, spec in step.new_grammars.items():
            key = spec.model_dump_json()
            future = self._by_spec.get(key) or self._threads.submit(
                lambda spec: self._vocabulary.grammars.compile(spec), spec
            )
            self._held[row] = self._not_joined[row] = self._by_spec[key] = future
        for row in step.dropped_grammars:
            self._held.pop(row, None)
        for row in (*step.dropped_grammars, *(join.row for join in step.joined)):
            self._not_joined.pop(row, None)

    def finished(self, idle: bool) -> dict[int, Failure | None]:
        if idle:
            busy = {future for future in self._not_joined.values() if not future.done()}
            wait(busy, _IDLE_WAIT, FIRST_COMPLETED)
        done = {row: future for row, future in self._not_joined.items() if future.done()}
        return {
            row: GrammarFailure(error) if (error := future.exception()) else None
            for row, future in done.items()
        }
