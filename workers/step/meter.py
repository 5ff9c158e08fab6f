"""What a shard measures of its own steps."""

import time
from collections.abc import Callable


class StepMeter:
    """Both arguments give running totals: of seconds spent on other shards, and of compilations."""

    def __init__(
        self, waited: Callable[[], float] | None = None, compiled: Callable[[], int] = lambda: 0
    ) -> None:
        self._waited, self._compiled = waited or (lambda: 0.0), compiled
        self._compilations = compiled()
        self.start()

    def start(self) -> None:
        self.seconds = {"exchange": 0.0}  # by phase
        self._marks = time.perf_counter(), self._waited()

    def end_phase(self, phase: str) -> None:
        (started, waited_before), self._marks = self._marks, (time.perf_counter(), self._waited())
        waited = self._marks[1] - waited_before
        self.seconds[phase] = self._marks[0] - started - waited
        self.seconds["exchange"] += waited

    def new_compilations(self) -> int:
        before, self._compilations = self._compilations, self._compiled()
        return self._compilations - before
