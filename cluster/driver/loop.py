"""A replica's driver: schedule, run, update. It runs in an actor, and knows nothing of Ray."""

import time
from collections.abc import Sequence
from typing import Protocol

from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.messages import Admit, Progress, Release, Report
from samplepool.workers.messages import Step, StepResult


class Shards(Protocol):
    """A replica's shards. A method raises PoolError if one of them is dead."""

    def submit(self, step: Step) -> None: ...

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""

    def check(self) -> None: ...


class Driver:
    def __init__(self, scheduler: Scheduler, shards: Shards, max_steps_in_flight: int) -> None:
        self._scheduler = scheduler
        self._shards = shards
        self._max_steps_in_flight = max_steps_in_flight
        self._queued_at: dict[int, float] = {}

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        """The shards go on with the later steps while the pool reads this one's report."""
        scheduler, started = self._scheduler, time.perf_counter()
        for command in commands:
            self._obey(command, started)

        waited = self._fill(self._max_steps_in_flight)
        scheduling = time.perf_counter() - started

        progress: list[Progress] = []
        seconds, tokens = {}, scheduler.oldest_step_tokens
        if scheduler.steps_in_flight:
            result, collected = self._shards.collect(), time.perf_counter()
            progress = scheduler.update(result)
            # Steps that had to wait for these tokens need not wait for the pool as well.
            waited |= self._fill(self._max_steps_in_flight - 1)
            scheduling += time.perf_counter() - collected
            seconds = {"schedule": scheduling, **result.seconds} if result.seconds else {}
        else:
            self._shards.check()
        state = scheduler.load, scheduler.busy
        return Report(scheduler.epoch, progress, waited, seconds, *state, tokens)

    def _fill(self, steps: int) -> dict[int, float]:
        """Have this many steps in flight. Returns how long the rows that start have waited."""
        waited = {}
        while self._scheduler.steps_in_flight < steps and (step := self._scheduler.schedule()):
            self._shards.submit(step)
            for join in step.joined:
                if join.row in self._queued_at:
                    waited[join.row] = time.perf_counter() - self._queued_at.pop(join.row)
        return waited

    def _obey(self, command: Admit | Release, now: float) -> None:
        if isinstance(command, Admit):
            self._scheduler.add(command)
            self._queued_at[command.row] = now
        else:
            self._scheduler.remove(command.row)
            self._queued_at.pop(command.row, None)
