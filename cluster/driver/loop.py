"""A replica's driver: schedule, run, update. It runs in an actor, and knows nothing of Ray."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from samplepool.cluster.driver.publisher import Publisher
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.messages import (
    Admit,
    Command,
    GiveBack,
    Progress,
    Release,
    Report,
    RowStart,
    Stamp,
)
from samplepool.workers.messages import Control, RoutedExperts, Step, StepResult


class Shards(Protocol):
    """A replica's shards, of all its stages. A method raises PoolError if one of them is dead."""

    def submit(self, step: Step) -> None:
        """Start a step. It runs after those that are in flight already."""

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""

    def control(self, control: Control) -> None:
        """Wait until every shard has acknowledged `control`. No step may be in flight."""

    def check(self) -> None:
        """Make sure that the shards are alive, while there is no step to show it."""


class Driver:
    def __init__(self, scheduler: Scheduler, shards: Shards, max_steps_in_flight: int) -> None:
        self._scheduler = scheduler
        self._shards = shards
        self._max_steps_in_flight = max_steps_in_flight
        self._publisher = Publisher(scheduler.has_row)
        self._queued_at: dict[int, float] = {}  # By row, until it first runs.
        self._control = Control()  # The one that the shards have acknowledged.
        self._next_control: Control | None = None  # It waits for the steps in flight to return.

    def step(self, commands: Sequence[Command]) -> Report:
        """Obey the commands, and report on the oldest step in flight.

        The shards go on with the later steps while the pool reads the report.
        """
        scheduler = self._scheduler
        started = time.perf_counter()
        given_back = []
        for command in commands:
            if isinstance(command, GiveBack):
                given_back += self._give_back(command.rows)
            else:
                self._obey(command, started)
        new_rows = self._submit_steps(self._max_steps_in_flight)
        scheduling_seconds = time.perf_counter() - started

        progress: list[Progress] = []
        routed_experts: Mapping[int, RoutedExperts] = {}
        seconds = {}
        tokens = scheduler.oldest_step_tokens
        ran_under = self._control.number
        if scheduler.steps_in_flight:
            result = self._shards.collect()
            collected = time.perf_counter()
            progress = scheduler.update(result)
            routed_experts = result.routed_experts
            # Steps that had to wait for these tokens need not wait for the pool as well.
            new_rows |= self._submit_steps(self._max_steps_in_flight - 1)
            scheduling_seconds += time.perf_counter() - collected
            if result.seconds:
                seconds = {"schedule": scheduling_seconds, **result.seconds}
        else:
            self._shards.check()

        report = Report(
            epoch=scheduler.epoch,
            progress=progress,
            started=new_rows,
            seconds=seconds,
            tokens=tokens,
            load=scheduler.load,
            busy=scheduler.busy and not self._control.is_idle,
            acknowledged=self._control.number,
            ran_under=ran_under,
            routed_experts=routed_experts,
            given_back=given_back,
        )
        return self._publisher.publish(report)

    def _obey(self, command: Admit | Release | Stamp | Control, now: float) -> None:
        if isinstance(command, Admit):
            self._scheduler.add(command)
            self._queued_at[command.row] = now
            if command.owner:
                self._publisher.add(command.row, command.owner)
        elif isinstance(command, Release):
            self._remove(command.row)
        elif isinstance(command, Stamp):
            self._publisher.add_stamp(command)
        else:
            self._next_control = command  # It holds the whole state, so it replaces an earlier one.

    def _remove(self, row: int) -> None:
        self._scheduler.remove(row)
        self._publisher.remove(row)
        self._queued_at.pop(row, None)

    def _give_back(self, most: int) -> list[int]:
        rows: list[int] = []
        while len(rows) < most and (row := self._scheduler.next_waiting()) is not None:
            self._remove(row)
            rows.append(row)
        return rows

    def _submit_steps(self, most_in_flight: int) -> dict[int, RowStart]:
        """Submit as many steps as there is room for. Returns the rows that start in them."""
        self._apply_control()
        new_rows: dict[int, RowStart] = {}
        if self._next_control or self._control.is_idle:
            return new_rows
        while self._scheduler.steps_in_flight < most_in_flight:
            step = self._scheduler.schedule()
            if step is None:
                break
            self._shards.submit(step)
            for join in step.joined:
                if join.row in self._queued_at:
                    waited = time.perf_counter() - self._queued_at.pop(join.row)
                    new_rows[join.row] = RowStart(waited=waited, cached_tokens=join.computed)
        return new_rows

    def _apply_control(self) -> None:
        """It takes effect between two steps, and so at the same point on every shard."""
        if self._next_control is None or self._scheduler.steps_in_flight:
            return
        self._shards.control(self._next_control)
        if self._next_control.sleep_level or self._next_control.weights != self._control.weights:
            self._scheduler.drop_kv_cache()
        self._scheduler.set_cache_salt(self._next_control.cache_salt)
        self._control = self._next_control
        self._next_control = None
