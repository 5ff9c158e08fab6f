"""A replica's driver: schedule, run, update. It runs in an actor, and knows nothing of Ray."""

import time
from collections.abc import Sequence
from typing import Protocol

from samplepool.cluster.messages import Admit, Progress, Release, Report
from samplepool.cluster.scheduler import Scheduler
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

        waited = {}
        while scheduler.steps_in_flight < self._max_steps_in_flight:
            step = scheduler.schedule()
            if step is None:
                break
            self._shards.submit(step)
            for join in step.joined:
                if join.row in self._queued_at:
                    waited[join.row] = started - self._queued_at.pop(join.row)
        scheduling = time.perf_counter() - started

        progress: list[Progress] = []
        seconds = {}
        if scheduler.steps_in_flight:
            result = self._shards.collect()
            progress = scheduler.update(result)
            seconds = {"schedule": scheduling, **result.seconds} if result.seconds else {}
        else:
            self._shards.check()
        return Report(scheduler.epoch, progress, waited, seconds, scheduler.load, scheduler.busy)

    def _obey(self, command: Admit | Release, now: float) -> None:
        if isinstance(command, Admit):
            self._scheduler.add(command)
            self._queued_at[command.row] = now
        else:
            self._scheduler.remove(command.row)
            self._queued_at.pop(command.row, None)
