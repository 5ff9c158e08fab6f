"""One replica's thread: start it, carry its steps, and start it again when it is lost."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Protocol

from samplepool.cluster.errors import NoRoomError, PoolError
from samplepool.cluster.messages import Admit, Load, Release, Report
from samplepool.cluster.outputs import ReplicaStatus, ShardStatus
from samplepool.cluster.routing.dispatcher import Lane
from samplepool.cluster.routing.engine import CLOSED
from samplepool.cluster.routing.groups import Group
from samplepool.sampling.errors import InvalidParameterError

if TYPE_CHECKING:
    from samplepool.cluster.replicas.manager import Fleet

logger = logging.getLogger("samplepool")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_SETTLED_SECONDS = 60  # A replica that lives this long is restarted with no pause.


class Replica(Protocol):
    """A method raises PoolError when a worker is lost, or once the keeper's `stop` is set."""

    device_kind: str
    cache_tokens: int
    kv_blocks: int
    driver_pid: int
    shards: list[ShardStatus]
    timings: Sequence[tuple[int, float]]  # The tokens and seconds of trial steps.

    def start(self, least_cache_tokens: int) -> None: ...

    def begin(self, epoch: int) -> None: ...

    def step(self, commands: Sequence[Admit | Release]) -> Report: ...

    def lost_a_node(self) -> bool: ...

    def close(self) -> None: ...


MakeReplica = Callable[[threading.Event], Replica]


class Keeper:
    """`state` is starting, healthy, restarting, draining, failed or gone."""

    def __init__(self, number: int, fleet: "Fleet", group: Group) -> None:
        self.number, self.group = number, group
        self.state = "starting"
        self.error: Exception | None = None  # Why it is not healthy.
        self.replica: Replica | None = None  # While it serves.
        self.failed_starts = 0
        self.retired = False
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name="samplepool-replica", daemon=True)
        self._fleet, self._engine = fleet, fleet.engine
        self._metrics = fleet.metrics.of_replica(number, group.config.device)
        self._max_restarts = group.config.max_restarts
        self._lane: Lane | None = None
        self._restarts = self._failures = 0  # The latter are failed starts in a row.
        self._crashes = 0  # Since it last did some work.
        self._past_preemptions = 0

    def retire(self) -> None:
        """Finish what it has, and go. The fleet's lock is held."""
        self.retired = True
        if self._lane:
            self.state = "draining"
            self._engine.drain(self._lane)
        else:
            self.stop.set()

    def status(self) -> ReplicaStatus:
        replica, load = self.replica, self._lane.load if self._lane else Load()
        return ReplicaStatus(
            number=self.number,
            state=self.state,
            error=str(self.error) if self.error else None,
            restarts=self._restarts,
            device_kind=replica.device_kind if replica else None,
            driver_pid=replica.driver_pid if replica else None,
            shards=list(replica.shards) if replica else [],
            running=load.running,
            waiting=load.waiting,
            kv_blocks_in_use=load.blocks_in_use,
            kv_blocks=replica.kv_blocks if replica else 0,
            preemptions=self._past_preemptions + load.preemptions,
            group=self.group.name,
        )

    def _run(self) -> None:
        try:
            while not (self.retired or self.stop.is_set() or self._engine.failure):
                with closing(self.group.make(self.stop)) as replica:
                    self._live(replica)
                if self._failures > self._max_restarts:
                    break
                if setbacks := min(self._failures + max(self._crashes - 1, 0), 20):
                    self.stop.wait(min(_FIRST_PAUSE * 2 ** (setbacks - 1), _LONGEST_PAUSE))
        except BaseException as error:  # Whatever happened, no caller may be left waiting.
            self._fleet.abort(error)
        finally:
            with self._fleet.changing():
                self.state = "gone" if self.retired or self._engine.failure is CLOSED else "failed"

    def _live(self, replica: Replica) -> None:
        started, lane = time.monotonic(), None
        try:
            replica.start(self._fleet.max_model_len)
            with self._fleet.changing():
                if self.retired:
                    return
                self._fleet.check_fit(replica, self.group)
                lane = self._engine.open_lane(
                    self.number, self.group, replica.cache_tokens, replica.timings
                )
                self._lane = lane
                self.replica, self.state, self.error = replica, "healthy", None
            replica.begin(lane.epoch)
            self._serve(replica, lane)
            self._leave(None)
            self._engine.close_lane(lane)
        except (PoolError, InvalidParameterError) as error:
            loss = self._engine.close_lane(lane) if lane else None
            self._leave(error)
            if self._engine.failure or (self.stop.is_set() and not loss):
                return
            if self._fleet.max_model_len:  # Until the pool has started, its caller is told instead.
                event = "is lost" if lane else "cannot start"
                logger.warning("Replica %d %s: %s", self.number, event, error)
            if isinstance(error, NoRoomError):
                return
            node_lost = isinstance(error, PoolError) and replica.lost_a_node()
            if loss:
                self._engine.judge(loss, str(error), node_lost)
                # It had started well. Crashes are bounded by the retries of those who cause them.
                settled = node_lost or time.monotonic() - started > _SETTLED_SECONDS
                self._crashes = 0 if settled else self._crashes + 1
                self._failures = int(not self._max_restarts)
            elif not node_lost:
                self._failures += 1

    def _serve(self, replica: Replica, lane: Lane) -> None:
        busy = False
        while (commands := self._engine.commands(lane, busy)) is not None:
            report = replica.step(commands)
            self._metrics.observe(report.seconds, report.load)
            if report.load.compilations and self.group.config.check_recompilation:
                problem = f"replica {self.number} compiled after warm-up"
                self._fleet.abort(PoolError(f"{problem}, and check_recompilation is on"))
            self._engine.absorb(lane, report)
            busy, self._crashes = report.busy, 0 if report.progress else self._crashes

    def _leave(self, error: Exception | None) -> None:
        with self._fleet.changing():
            if self._lane:
                self._past_preemptions += self._lane.load.preemptions
                if error and not (self.retired or self.stop.is_set()):
                    self.state, self._restarts = "restarting", self._restarts + 1
                    self._metrics.restarts.inc()
            else:
                self.failed_starts += 1
            self._lane, self.replica, self.error = None, None, error
            self._metrics.reset()
