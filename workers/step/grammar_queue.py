"""Grammars compile beside the steps, so that a slow one holds up only its own rows."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from weakref import WeakValueDictionary

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Failure, GrammarFailure
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import Step
from samplepool.workers.step.priority import lower_priority

_THREADS = 16
IDLE_WAIT = 0.02  # Seconds. A new request waits at most this long behind an empty step.


class GrammarQueue:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "samplepool-grammar", lower_priority)
        # By row. Its future keeps its grammar in the compiler's cache, across preemption too.
        self._held: dict[int, Future[object]] = {}
        # The same, for the rows that have yet to join. The driver is waiting to hear of these.
        self._not_joined: dict[int, Future[object]] = {}
        # By the grammar's JSON, so that rows with the same grammar share one compilation.
        self._by_spec: WeakValueDictionary[str, Future[object]] = WeakValueDictionary()
        # Build the compiler at once, since building it later would hold up the steps. If the
        # vocabulary does not allow one, the pool refuses every request that has a grammar.
        with contextlib.suppress(InvalidParameterError):
            _ = vocabulary.grammars

    def apply(self, step: Step) -> None:
        """Start to compile the step's new grammars, and forget those that it drops."""
        for row, spec in step.new_grammars.items():
            key = spec.model_dump_json()
            future = self._by_spec.get(key) or self._threads.submit(
                lambda spec: self._vocabulary.grammars.compile(spec), spec
            )
            self._held[row] = future
            self._not_joined[row] = future
            self._by_spec[key] = future
        for row in step.dropped_grammars:
            self._held.pop(row, None)
            self._not_joined.pop(row, None)
        for join in step.joined:
            self._not_joined.pop(join.row, None)

    def finished(self, idle: bool) -> dict[int, Failure | None]:
        """The waiting rows whose grammar is done: None for each, or why its grammar is unusable.

        If the shard is `idle`, this waits briefly for one, so that the driver does not spin.
        """
        if idle:
            busy = {future for future in self._not_joined.values() if not future.done()}
            wait(busy, IDLE_WAIT, FIRST_COMPLETED)
        outcomes: dict[int, Failure | None] = {}
        for row, future in self._not_joined.items():
            if future.done():
                error = future.exception()
                outcomes[row] = GrammarFailure(error) if error else None
        return outcomes
