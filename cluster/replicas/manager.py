"""The pool's replicas as a whole: how many there should be, and whether the pool can serve."""

import contextlib
import functools
import itertools
import logging
import platform
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata

from samplepool.cluster.config import MAX_REPLICAS, PoolConfig
from samplepool.cluster.errors import PoolError, RayGoneError, naming_group
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.outputs import PoolStatus, ReplicaStatus, RequestError
from samplepool.cluster.replicas.nodes import DrainingNode
from samplepool.cluster.replicas.supervisor import (
    SERVING,
    Replica,
    ReplicaFactory,
    ReplicaSupervisor,
)
from samplepool.cluster.routing.engine import CLOSED, Engine
from samplepool.cluster.routing.groups import Group
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import Control

logger = logging.getLogger("samplepool")


class ReplicaManager:
    """It has a supervisor for each replica. Its lock is always taken before the engine's."""

    def __init__(
        self,
        *,
        model: str,
        config: PoolConfig,
        engine: Engine,
        metrics: Metrics,
        groups: Sequence[Group],
        make_replica: ReplicaFactory,
    ) -> None:
        self.engine = engine
        self.metrics = metrics
        self.make_replica = make_replica
        # It is 0 until the first replicas have settled it. Later ones have to hold that much.
        self.max_model_len = 0
        self._model = model
        self._config = config
        self._wanted = dict.fromkeys(groups, 0)  # How many replicas each group should have.
        self._lock = threading.Condition()
        self._supervisors: list[ReplicaSupervisor] = []

    def start(self, model_len: int) -> None:
        """Wait for each group's `min_replicas`. The others go on trying."""
        with self._lock:
            needed = {}
            for group in self._wanted:
                self._resize(group, group.config.data_parallel_size)
                needed[group] = group.config.fewest_replicas
            self._wait_until_running(list(self._supervisors), needed)
            self.max_model_len = self._fit_in_caches(model_len)

    def scale(self, replicas: int, wait: bool, group_name: str | None = None) -> None:
        group = self._find_group(group_name)
        if type(replicas) is not int or not 0 <= replicas <= MAX_REPLICAS:
            problem = f"should be an integer from 0 to {MAX_REPLICAS}"
            raise InvalidParameterError("replicas", problem)
        least = group.config.fewest_replicas
        if (most := group.config.max_replicas) and not least <= replicas <= most:
            problem = f"should be from {least} to {most}, between which the pool scales itself"
            raise InvalidParameterError("replicas", problem)
        with self._lock:
            self.engine.raise_if_failed()
            staying = self._resize(group, replicas)
            if not wait or self.engine.sleep_level:  # No replica starts during a sleep.
                return
            leaving = [one for one in self._members(group) if one.retired]
            self._wait_until_running(staying, {group: len(staying)})
            while any(one.state not in ("gone", "failed") for one in leaving):
                self._lock.wait()

    def leave_nodes(self, draining: Mapping[str, DrainingNode]) -> None:
        """Start another replica for each that is on one of these, and retire it once that serves.

        One with nowhere to go serves for as long as its node lasts. Call this again and again.
        """
        with self.changing_state():
            if self.engine.failure:
                return
            for one in list(self._supervisors):
                shards = one.replica.shards if one.replica else ()
                nodes = [draining[shard.node_id] for shard in shards if shard.node_id in draining]
                if nodes and one.state == "healthy" and one.group.config.placement_group is None:
                    logger.warning(
                        "Replica %d moves off the draining node %s", one.number, nodes[0].name
                    )
                    one.await_successor(f"its node {nodes[0].name} is draining")
                    self._add_supervisor(one.group)
                elif one.state == "moving" and not self._lacks_replicas(one.group):
                    one.retire(is_urgent=any(node.has_deadline for node in nodes))

    def count_replicas(self) -> tuple[int, int]:
        """How many are wanted, and how many of those are starting."""
        with self._lock:
            states = [one.state for one in self._supervisors if not one.retired]
            return sum(self._wanted.values()), states.count("starting") + states.count("restarting")

    def status(self) -> PoolStatus:
        with self._lock:
            replicas = [supervisor.status() for supervisor in self._supervisors]
        first = next((replica for replica in replicas if replica.driver_pid), None)
        error = self._why_not_ready(replicas)
        healthy = sum(replica.state == "healthy" for replica in replicas)
        served = self.engine.served
        return PoolStatus(
            model=self._model,
            error=error,
            driver_pid=first.driver_pid if first and first.driver_pid else 0,
            shards=first.shards if first else [],
            max_model_len=self.max_model_len,
            running=sum(replica.running for replica in replicas),
            waiting=self.engine.waiting,
            kv_blocks_in_use=sum(replica.kv_blocks_in_use for replica in replicas),
            kv_blocks=sum(replica.kv_blocks for replica in replicas),
            preemptions=sum(replica.preemptions for replica in replicas),
            metrics_port=self.metrics.port,
            name=self._config.name,
            ready=error is None,
            replicas=replicas,
            paused=self.engine.paused,
            asleep=self.engine.sleep_level > 0,
            weight_version=served.weights.version,
            loras={name: str(one.weights.version) for name, one in served.adapters.items()},
            wanted_replicas=sum(self._wanted.values()),
            degraded=error is None and healthy < sum(self._wanted.values()),
            versions=_versions(),
            tokens_per_second=self.metrics.recent.tokens_per_second(),
            time_to_first_token_p50=self.metrics.recent.time_to_first_token(0.5),
            time_to_first_token_p99=self.metrics.recent.time_to_first_token(0.99),
        )

    def stage(self, control: Control | None) -> None:
        """Have every running replica read what `control` brings. Raises PoolError if one cannot.

        A replica that is lost meanwhile fails nothing: it restarts with whatever is served then.
        """
        with self._lock:
            replicas = {one.number: one.replica for one in self._supervisors if one.replica}
        waits = {number: replica.stage(control) for number, replica in replicas.items()}
        problems = {number: wait() for number, wait in waits.items()}
        for number, problem in problems.items():
            if problem:
                raise PoolError(f"replica {number} could not read the new weights: {problem}")

    def close(self) -> None:
        self._stop(CLOSED)
        for supervisor in list(self._supervisors):
            supervisor.thread.join()

    def fail_pool(self, error: BaseException) -> None:
        """End every request and replica, for an error that no restart can mend."""
        if self.engine.failure:
            return
        is_expected = isinstance(error, PoolError | RayGoneError)
        logger.error("The pool has failed: %s", error, exc_info=None if is_expected else error)
        message = str(error) if is_expected else repr(error)
        self._stop(RequestError("worker_died", message, retryable=True))

    def check_compatible(self, replica: Replica, group: Group) -> None:
        """Requests move between replicas, so each must hold any of them and give the same bits."""
        group.kind = group.kind or replica.device_kind
        if replica.device_kind != group.kind:
            raise PoolError(
                f"its kernels are {replica.device_kind}, and those of its group are {group.kind}; "
                "install the same samplepool on every node, and give unlike devices a group each"
            )
        if replica.cache_tokens < self.max_model_len:
            raise PoolError(
                f"its node has memory for a KV cache of {replica.cache_tokens} tokens, "
                f"and max_model_len is {self.max_model_len}"
            )

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        """Supervisors change their state inside this, so that the pool can act on the change."""
        with self._lock:
            try:
                yield
            finally:
                self._supervisors = [one for one in self._supervisors if one.state != "gone"]
                self.metrics.healthy.set(sum(one.state in SERVING for one in self._supervisors))
                self._lock.notify_all()
            if self.max_model_len:  # Until then, `start` reports failures.
                self._act_on_failed_replicas()

    def _act_on_failed_replicas(self) -> None:
        alive = {one.group.kind for one in self._supervisors if one.state != "failed"}
        if self._supervisors and not alive:
            self.fail_pool(PoolError(f"no replica can be restarted: {self._supervisors[-1].error}"))
        # A pool that is scaled to nothing at all keeps its requests for later.
        lost = {group.kind for group in self._wanted} - alive if alive else set()
        self.engine.set_lost_kinds(frozenset(lost))

    def _why_not_ready(self, replicas: list[ReplicaStatus]) -> str | None:
        if failure := self.engine.failure:
            return failure.message
        if any(replica.state in SERVING for replica in replicas):
            return None
        errors = (replica.error for replica in replicas if replica.error)
        return next(errors, "no replica is running")

    def _fit_in_caches(self, model_len: int) -> int:
        """A request must fit in every replica's KV cache alone, or it could never finish."""
        groups = {one.replica.cache_tokens: one.group for one in self._supervisors if one.replica}
        smallest = min(groups)
        if (self._config.max_model_len or 0) > smallest:
            group = groups[smallest]
            problem = f"{model_len} is more than the KV cache's {smallest} tokens"
            with naming_group(group.name, len(self._wanted)):
                raise InvalidParameterError("max_model_len", f"{problem}; {_cache_advice(group)}")
        return min(model_len, smallest)

    def _find_group(self, name: str | None) -> Group:
        found = [group for group in self._wanted if name in (None, group.name)]
        if len(found) != 1:
            names = " or ".join(repr(group.name) for group in self._wanted)
            raise InvalidParameterError("group", f"should be {names}")
        return found[0]

    def _lacks_replicas(self, group: Group) -> bool:
        """Whether fewer would serve than are wanted, if one that is moving went."""
        return sum(one.state in SERVING for one in self._members(group)) <= self._wanted[group] > 0

    def _members(self, group: Group) -> list[ReplicaSupervisor]:
        return [supervisor for supervisor in self._supervisors if supervisor.group is group]

    def _resize(self, group: Group, replicas: int) -> list[ReplicaSupervisor]:
        """Returns the supervisors that stay. New ones take the place of any that have given up."""
        self._wanted[group] = replicas
        self.metrics.wanted.set(sum(self._wanted.values()))
        with self.changing_state():
            for supervisor in self._members(group):
                if supervisor.state == "failed":
                    self._supervisors.remove(supervisor)
            present = [one for one in self._members(group) if not one.retired]
            present.sort(key=lambda one: (one.state != "healthy", one.number))
            for supervisor in present[replicas:]:
                supervisor.retire()
            staying = present[:replicas]
            while len(staying) < replicas:
                staying.append(self._add_supervisor(group))
        return staying

    def _add_supervisor(self, group: Group) -> ReplicaSupervisor:
        taken = {supervisor.number for supervisor in self._supervisors}
        number = next(number for number in itertools.count() if number not in taken)
        supervisor = ReplicaSupervisor(number, group, self)
        self._supervisors.append(supervisor)
        supervisor.thread.start()
        return supervisor

    def _wait_until_running(
        self, supervisors: list[ReplicaSupervisor], needed: Mapping[Group, int]
    ) -> None:
        """Raises the first error once so many starts have failed that `needed` cannot be met."""
        failed_before = {supervisor: supervisor.failed_starts for supervisor in supervisors}

        def has_failed(one: ReplicaSupervisor) -> bool:
            return one.failed_starts > failed_before[one] or one.state == "failed"

        def has_enough(group: Group) -> bool:
            members = [one for one in supervisors if one.group is group]
            # One that a later `scale` has retired meanwhile is not waited for.
            if sum(bool(one.replica or one.retired) for one in members) >= needed[group]:
                return True
            self.engine.raise_if_failed()
            errors = [x.error for x in members if has_failed(x) and x.error and not x.retired]
            if len(members) - len(errors) < needed[group]:
                with naming_group(group.name, len(self._wanted)):
                    raise errors[0]
            return False

        # A list, so that a later group's error does not wait for an earlier group's start.
        while not all([has_enough(group) for group in needed]):  # noqa: C419
            self._lock.wait()

    def _stop(self, failure: RequestError) -> None:
        self.engine.shut_down(failure)
        with self._lock:
            for supervisor in self._supervisors:
                supervisor.stop.set()
            self._lock.notify_all()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("samplepool", "ray"):
        with contextlib.suppress(metadata.PackageNotFoundError):  # It came as a working_dir.
            versions[package] = metadata.version(package)
    return versions


def _cache_advice(group: Group) -> str:
    if group.config.kv_cache_tokens or group.config.device not in ("cuda", "tpu"):
        return "raise kv_cache_tokens"
    return "lower it, or raise gpu_memory_utilization or tensor_parallel_size"
