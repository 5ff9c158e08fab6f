"""One copy of the model on Ray: a placement group, its shard actors and a driver actor."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.driver.actor import DriverActor
from samplepool.cluster.driver.scheduler import Limits
from samplepool.cluster.driver.shard_calls import named
from samplepool.cluster.driver.speculation import Lookup
from samplepool.cluster.errors import PoolError, RayGoneError
from samplepool.cluster.messages import Admit, Release, Report
from samplepool.cluster.model.description import Model
from samplepool.cluster.outputs import ShardStatus
from samplepool.cluster.replicas.load_progress import Progress
from samplepool.cluster.replicas.placement import Group, Placer, unreachable
from samplepool.cluster.runtime.calls import (
    Actor,
    Heartbeat,
    Reply,
    await_replies,
    await_wires,
    call_wires,
)
from samplepool.cluster.runtime.session import while_connected
from samplepool.workers.actor import ShardActor
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.progress import latest_progress
from samplepool.workers.transport.rpc import Wire
from samplepool.workers.transport.sockets import Mesh
from samplepool.workers.weights.checkpoint import refuse_unread

logger = logging.getLogger("samplepool")

_DRIVER_GRACE = 10  # Seconds in which the driver can report a silent shard before it is blamed.
_LOADING_PATIENCE = 20  # Times heartbeat_timeout. A new process may be slow to answer at all.
_DYING_SECONDS = 1  # When a node goes, its workers die a moment before it does.


def _as_actor(kind: type) -> Any:
    """It gains two methods, which have a thread of their own and so answer during a step."""

    @ray.method(concurrency_group="ping")
    def progress(self: object) -> str:
        return latest_progress()

    @ray.method(concurrency_group="ping")
    def pid(self: object) -> int:
        return os.getpid()

    # Task events would cost each step a message to the head.
    options: Any = {"concurrency_groups": {"ping": 1}, "enable_task_events": False}
    return ray.remote(**options)(type(kind.__name__, (kind,), {"pid": pid, "progress": progress}))


class Replica:
    """See `keeper.Replica`."""

    def __init__(
        self, model: Model, config: PoolConfig, placer: Placer, stop: threading.Event, timed: bool
    ) -> None:
        self.device_kind = ""
        self.cache_tokens = self.kv_blocks = self.driver_pid = 0
        self.shards: list[ShardStatus] = []
        self.timings: Sequence[tuple[int, float]] = ()
        self._timed = timed
        self._model, self._config, self._placer, self._stop = model, config, placer, stop
        self._cleanup = ExitStack()
        self._nodes: list[str] = []
        self._actors: dict[str, Actor] = {}
        self._wire: Wire | None = None

    def start(self, least_cache_tokens: int) -> None:
        config, placer = self._config, self._placer
        group, self._nodes = placer.reserve(self._check, self._cleanup)
        shard, driver = _as_actor(ShardActor), _as_actor(DriverActor)
        width, together = config.shards, len(self._nodes) // group.bundle_count
        actors = [self._spawn(shard, group, at // together, True) for at in range(len(self._nodes))]
        stages = [actors[first : first + width] for first in range(0, len(actors), width)]
        self._driver = self._spawn(driver, group, 0, False)
        self._actors = {**named(stages), "the driver": self._driver}

        spec = self._model.shard_spec(config, placer.threads)
        spec = replace(spec, crowd=placer.stages_per_node, least_cache_tokens=least_cache_tokens)
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        hosts = [addresses[node] for node in self._nodes]
        infos = self._load(named(stages), hosts, spec)
        for warning in sorted({warning for info in infos for warning in info.warnings}):
            logger.warning("%s", warning)
        limits = Limits(
            config.max_num_seqs,
            config.max_num_batched_tokens,
            infos[0].block_size,
            min(info.num_blocks for info in infos),
            config.enable_prefix_caching,
            spec.max_logits,
            _lookup(config),
            config.pipeline_parallel_size,
        )
        self.device_kind = " and ".join(sorted({info.device_kind for info in infos}))
        self.kv_blocks = limits.num_blocks - 1
        self.cache_tokens = self.kv_blocks * limits.block_size
        calls = {actor.pid.remote(): name for name, actor in self._actors.items()}
        near = len(stages) == len(set(self._nodes)) == 1
        calls[self._driver.start.remote(stages, limits, config.step_timeout, near)] = "the driver"
        *pids, self.driver_pid, _ = self._await(calls, _LOADING_PATIENCE)
        if self._timed:
            call = self._driver.time_steps.remote(spec.max_model_len - 1)
            [self.timings] = self._await({call: "the driver"})

        for number, (pid, info) in enumerate(zip(pids, infos, strict=True)):
            stage, rank = divmod(number, width)
            where = stage, self._nodes[number], hosts[number]
            self.shards.append(ShardStatus(rank, pid, placer.threads, info.weight_bytes, *where))

    def begin(self, epoch: int) -> None:
        self._check()
        self._await({self._driver.begin.remote(epoch, self._config.steps_in_flight): "the driver"})
        if self._nodes[0] == ray.get_runtime_context().get_node_id():
            wire = Wire(self._await({self._driver.open_door.remote(): "the driver"})[0])
            self._cleanup.callback(wire.close)
            # A process in a container of its own may share the node and not its sockets.
            self._wire = None if wire.broken else wire

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        self._check()
        timeout = self._config.step_timeout + _DRIVER_GRACE
        if self._wire:
            call_wires([self._wire], commands)
            [report] = await_wires({"the driver": self._wire}, self._actors, timeout, self._watch())
        else:
            [report] = self._await({self._driver.step.remote(commands): "the driver"}, 1, timeout)
        assert isinstance(report, Report)
        return report

    def lost_a_node(self) -> bool:
        time.sleep(_DYING_SECONDS)
        return ray.is_initialized() and bool(unreachable(self._nodes))

    def close(self) -> None:
        self._cleanup.close()

    def _check(self) -> None:
        if not ray.is_initialized():  # Any other call would quietly start a new Ray.
            raise RayGoneError("Ray was shut down while the pool was open")
        if self._stop.is_set():
            raise PoolError("the replica was stopped")

    def _await(
        self, replies: Mapping[Reply, str], patience: int = 1, timeout: float | None = None
    ) -> list[Any]:
        return await_replies(replies, timeout, self._watch(patience))

    def _watch(self, patience: int = 1) -> Callable[[], None]:
        heartbeat = Heartbeat(self._actors, patience * self._config.heartbeat_timeout)

        def meanwhile() -> None:
            self._check()
            heartbeat()

        return meanwhile

    def _spawn(self, kind: Any, group: Group, bundle: int, is_shard: bool) -> Actor:
        # The bundle holds the CPUs. A shard takes the rest itself, so that Ray shows it devices.
        others = dict(self._config.resources_per_shard or {}) if is_shard else {}
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        actor = kind.options(
            num_cpus=0,
            num_gpus=others.pop("GPU", None),
            resources=others,
            scheduling_strategy=strategy,
        ).remote()
        self._cleanup.callback(while_connected, ray.kill, actor)
        return actor

    def _load(
        self, actors: Mapping[str, Actor], hosts: Sequence[str], spec: ShardSpec
    ) -> list[ShardInfo]:
        loads = {}
        for stage in range(spec.stages):
            members = slice(stage * spec.shards, (stage + 1) * spec.shards)
            shards = list(actors.items())[members]
            meeting = self._meeting(shards, self._nodes[members], hosts[members])
            for rank, (name, actor) in enumerate(shards):
                loads[actor.load.remote(spec, rank, meeting, stage)] = name
        watch, progress = self._watch(_LOADING_PATIENCE), Progress(next(iter(actors.values())))

        def meanwhile() -> None:
            watch()
            progress.log()

        infos: list[ShardInfo] = await_replies(loads, None, meanwhile)
        refuse_unread(frozenset.intersection(*(info.unread for info in infos)))
        return infos

    def _meeting(
        self, shards: Sequence[tuple[str, Actor]], nodes: Sequence[str], hosts: Sequence[str]
    ) -> str | Mesh | None:
        """Where a stage's shards find each other."""
        if len(shards) == 1:
            return None
        if len(set(nodes)) == 1 and (self._config.device, self._config.backend) == ("cpu", "torch"):
            name, first = shards[0]
            return str(self._await({first.create_region.remote(): name}, _LOADING_PATIENCE)[0])
        calls = {x.listen.remote(host): name for (name, x), host in zip(shards, hosts, strict=True)}
        return Mesh(self._await(calls, _LOADING_PATIENCE), secrets.token_bytes(32))


def _lookup(config: PoolConfig) -> Lookup | None:
    if (asked := config.speculative_config) is None:
        return None
    return Lookup(asked.num_speculative_tokens, asked.prompt_lookup_min, asked.prompt_lookup_max)
