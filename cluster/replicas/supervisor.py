"""One replica's thread: start it, carry its steps, and start it again when it is lost."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from typing import Literal, Protocol

from samplepool.cluster.errors import NoRoomError, PoolError
from samplepool.cluster.messages import Command, Load, Report
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import ReplicaStatus, ShardStatus
from samplepool.cluster.routing.channel import ReplicaChannel
from samplepool.cluster.routing.engine import CLOSED, Engine
from samplepool.cluster.routing.groups import Group
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import Control
from samplepool.workers.weights.digests import ModelChangedError
from samplepool.workers.weights.hub_access import HubDownloadError
from samplepool.workers.weights.spooled import SpooledWeights

logger = logging.getLogger("samplepool")

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
_MAX_DOUBLINGS = 20
_STABLE_SECONDS = 60  # A replica that has lived this long is restarted with no backoff.

State = Literal["starting", "healthy", "moving", "restarting", "draining", "failed", "gone"]
SERVING = ("healthy", "moving")


class Replica(Protocol):
    """One life of a replica. ray_replica.py has the real one.

    A method raises PoolError when a worker is lost, or once the supervisor's `stop` is set. The
    attributes are known after `start`.
    """

    device_kind: str
    cache_tokens: int
    kv_blocks: int
    driver_pid: int
    shards: list[ShardStatus]
    timings: Sequence[tuple[int, float]]  # The tokens and seconds of trial steps.

    def start(self, min_cache_tokens: int, weights: SpooledWeights | None) -> None:
        """Find room, and load the model. Raises NoRoomError if the cluster has none."""

    def stage(self, control: Control | None) -> Callable[[], str | None]:
        """Have the shards begin `BaseRunner.stage`. Any thread may call it, during a step too.

        It returns a function that waits for them, and tells why they failed if they did.
        """

    def begin(self, epoch: int, control: Control) -> None:
        """Get ready for `step`, in the state that the pool wants."""

    def step(self, commands: Sequence[Command]) -> Report: ...

    def lost_nodes(self) -> list[str]:
        """After a failure: the names of those of its nodes that are dead or cut off."""

    def close(self) -> None: ...


ReplicaFactory = Callable[[Group, threading.Event], Replica]


class Manager(Protocol):
    """What a supervisor needs of `manager.ReplicaManager`."""

    engine: Engine
    metrics: Metrics
    make_replica: ReplicaFactory
    max_model_len: int

    def changing_state(self) -> AbstractContextManager[None]: ...

    def check_compatible(self, replica: Replica, group: Group) -> None: ...

    def fail_pool(self, error: BaseException) -> None: ...


class ReplicaSupervisor:
    """Keeps replica `number` of `group` running, from `thread.start()` until `retire` or `stop`."""

    def __init__(self, number: int, group: Group, manager: Manager) -> None:
        self.number = number
        self.group = group
        self.state: State = "starting"
        self.error: Exception | None = None  # Why it is not healthy.
        self.replica: Replica | None = None  # While it serves.
        self.failed_starts = 0
        self.retired = False
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name="samplepool-replica", daemon=True)
        self._manager = manager
        self._engine = manager.engine
        self._metrics = manager.metrics.of_replica(number, group.config.device)
        self._channel: ReplicaChannel | None = None
        self._restarts = 0
        self._last_loss: str | None = None
        self._failed_starts_in_a_row = 0
        self._crashes_without_work = 0
        self._past_preemptions = 0  # Those of its earlier lives.

    def await_successor(self, why: str) -> None:
        """It serves until `retire`, and is not restarted. The manager's lock is held."""
        self.retired = True
        self.state = "moving"
        self.error = PoolError(why)

    def retire(self, is_urgent: bool = False) -> None:
        """Have it go once its requests have finished, or moved. The manager's lock is held."""
        self.retired = True
        if self._channel:
            self.state = "draining"
            self._engine.drain(self._channel, is_urgent)
        else:
            self.stop.set()

    def status(self) -> ReplicaStatus:
        replica = self.replica
        load = self._channel.load if self._channel else Load()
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
            last_loss=self._last_loss,
        )

    def _run(self) -> None:
        try:
            while self._is_wanted():
                with closing(self._manager.make_replica(self.group, self.stop)) as replica:
                    self._run_one_life(replica)
                if self._failed_starts_in_a_row > self._restarts_allowed():
                    break
                self.stop.wait(self._backoff_seconds())
        except BaseException as error:  # Whatever happened, no caller may be left waiting.
            self._manager.fail_pool(error)
        finally:
            with self._manager.changing_state():
                is_wanted = not (self.retired or self._engine.failure is CLOSED)
                self.state = "failed" if is_wanted else "gone"

    def _is_wanted(self) -> bool:
        self._engine.wait_until_awake(self.stop)
        return not (self.retired or self.stop.is_set() or self._engine.failure)

    def _restarts_allowed(self) -> int:
        """Waiting does not mend changed files. One more try allows for a copy that is under way."""
        limit = self.group.config.max_restarts
        return min(limit, 1) if _is_fault_in_files(self.error) else limit

    def _backoff_seconds(self) -> float:
        """None after a single crash, and then twice as long after each further setback."""
        setbacks = self._failed_starts_in_a_row + max(self._crashes_without_work - 1, 0)
        if not setbacks:
            return 0.0
        doublings = min(setbacks - 1, _MAX_DOUBLINGS)
        return min(_FIRST_BACKOFF_SECONDS * 2.0**doublings, _LONGEST_BACKOFF_SECONDS)

    def _run_one_life(self, replica: Replica) -> None:
        started_at = time.monotonic()
        try:
            self._start(replica)
            channel = self._join_pool(replica)
        except (PoolError, InvalidParameterError) as error:
            self._handle_failed_start(replica, error)
            return
        if channel is None:
            return
        try:
            self._serve(replica, channel)
        except (PoolError, InvalidParameterError) as error:
            self._handle_loss(replica, channel, error, started_at)
        else:
            self._leave_pool(None)
            self._engine.close_channel(channel)

    def _start(self, replica: Replica) -> None:
        """`begin` makes up for any update that comes meanwhile."""
        weights = self._engine.served.weights  # Holding them keeps their tensors until it has read.
        try:
            replica.start(self._manager.max_model_len, weights.spooled)
        except ModelChangedError as error:
            if self._engine.served.weights is weights:
                raise
            raise PoolError(f"the folder changed for an update: {error}") from None

    def _join_pool(self, replica: Replica) -> ReplicaChannel | None:
        """None if it was retired while it started."""
        with self._manager.changing_state():
            if self.retired:
                return None
            self._manager.check_compatible(replica, self.group)
            self._channel = self._engine.open_channel(
                self.number, self.group, replica.cache_tokens, replica.timings
            )
            self.replica = replica
            self.state = "healthy"
            self.error = None
            return self._channel

    def _serve(self, replica: Replica, channel: ReplicaChannel) -> None:
        """Carry commands and reports, until the replica has drained or the pool has ended."""
        replica.begin(channel.epoch, channel.first_control)
        busy = False
        while (commands := self._engine.next_commands(channel, busy)) is not None:
            report = replica.step(commands)
            self._metrics.observe(report.seconds, report.load)
            if report.load.compilations and self.group.config.check_recompilation:
                problem = f"replica {self.number} compiled after warm-up"
                self._manager.fail_pool(PoolError(f"{problem}, and check_recompilation is on"))
            self._engine.accept_report(channel, report)
            busy = report.busy
            if report.progress or report.forwarded:
                self._crashes_without_work = 0

    def _handle_failed_start(self, replica: Replica, error: Exception) -> None:
        with self._manager.changing_state():
            self.failed_starts += 1
            self.error = error
        if self._engine.failure or self.stop.is_set():
            return
        self._warn("cannot start", error)
        # Nodes come and go on spot machines, so a lack of them never makes a replica give up.
        if not (isinstance(error, NoRoomError) or _lost_nodes(replica, error)):
            self._failed_starts_in_a_row += 1

    def _handle_loss(
        self, replica: Replica, channel: ReplicaChannel, error: Exception, started_at: float
    ) -> None:
        lost = self._engine.close_channel(channel)  # First, so that its requests move at once.
        self._leave_pool(error)
        if self._engine.failure:
            return
        self._warn("is lost", error)
        nodes = _lost_nodes(replica, error)
        if nodes:  # Ray's own words for that are about sockets.
            self.error = PoolError(f"its node {' and '.join(nodes)} was lost")
            logger.warning("Replica %d: %s", self.number, self.error)
        self._last_loss = str(self.error)
        self._engine.settle_loss(lost, str(error), node_lost=bool(nodes))
        if nodes or time.monotonic() - started_at > _STABLE_SECONDS:
            self._crashes_without_work = 0
        else:
            self._crashes_without_work += 1
        # It had started well, and crashes are bounded by the retries of the requests that cause
        # them. So a loss counts against the replica only if it may not restart at all.
        self._failed_starts_in_a_row = 0 if self.group.config.max_restarts else 1

    def _leave_pool(self, error: Exception | None) -> None:
        with self._manager.changing_state():
            assert self._channel
            self._past_preemptions += self._channel.load.preemptions
            if error and not (self.retired or self.stop.is_set()):
                self.state = "restarting"
                self._restarts += 1
                self._metrics.restarts.inc()
            self._channel = None
            self.replica = None
            self.error = error
            self._metrics.reset()

    def _warn(self, event: str, error: Exception) -> None:
        if self._manager.max_model_len:  # Until the pool has started, its caller is told instead.
            notes = getattr(error, "__notes__", ())  # A worker's traceback, if it raised.
            cause = "\n".join([str(error), *notes])
            logger.warning("Replica %d %s: %s", self.number, event, cause)


def _is_fault_in_files(error: BaseException | None) -> bool:
    """Whether the model's files are not the pool's any more.

    A shard's other refusals may pass: a process that has just died can still hold its device.
    """
    is_about_model = isinstance(error, InvalidParameterError) and error.field == "model"
    return is_about_model and not isinstance(error, HubDownloadError)


def _lost_nodes(replica: Replica, error: Exception) -> list[str]:
    return replica.lost_nodes() if isinstance(error, PoolError) else []
