"""What a shard measures of its own steps."""

import time
from collections.abc import Callable


class StepMeter:
    """Times the phases of a step, and counts the kernels that were compiled during it.

    Both arguments give running totals: `waited` of the seconds spent waiting for other shards,
    and `compiled` of compilations. Waiting is taken out of each phase, and reported as "exchange".
    """

    def __init__(
        self, waited: Callable[[], float] | None = None, compiled: Callable[[], int] = lambda: 0
    ) -> None:
        self._waited = waited or (lambda: 0.0)
        self._compiled = compiled
        self._compilations = compiled()
        self.start()

    def start(self) -> None:
        self.seconds = {"exchange": 0.0}  # By phase.
        self._phase_start = time.perf_counter()
        self._waited_before_phase = self._waited()

    def end_phase(self, phase: str) -> None:
        now = time.perf_counter()
        waited_in_all = self._waited()
        waited = waited_in_all - self._waited_before_phase
        self.seconds[phase] = now - self._phase_start - waited
        self.seconds["exchange"] += waited
        self._phase_start = now
        self._waited_before_phase = waited_in_all

    def new_compilations(self) -> int:
        """How many there have been since the last call."""
        before = self._compilations
        self._compilations = self._compiled()
        return self._compilations - before
