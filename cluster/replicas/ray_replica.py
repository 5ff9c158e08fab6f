"""One copy of the model on Ray: a placement group, its shard actors and a driver actor."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samplepool.cluster.config import PoolConfig, SpeculativeConfig
from samplepool.cluster.driver.actor import DriverActor
from samplepool.cluster.driver.draft_policy import DraftModelLimits
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.shard_calls import name_shards
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.errors import NoRoomError, PoolError, RayGoneError
from samplepool.cluster.messages import Command, Report
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.outputs import ShardStatus
from samplepool.cluster.replicas.load_progress import LoadProgress, ShardActivity, own_activity
from samplepool.cluster.replicas.nodes import name_nodes, unreachable
from samplepool.cluster.replicas.placement import PlacementGroup, Room, RoomFinder
from samplepool.cluster.runtime.calls import (
    Actor,
    Reply,
    await_replies,
    await_rpc_replies,
    call_all,
)
from samplepool.cluster.runtime.heartbeat import Heartbeat
from samplepool.cluster.runtime.session import while_connected
from samplepool.workers.actor import ShardActor
from samplepool.workers.messages import Control, ShardInfo, ShardSpec
from samplepool.workers.registry import find_backend
from samplepool.workers.transport.rpc import RpcClient
from samplepool.workers.transport.sockets import PeerAddresses
from samplepool.workers.weights.checkpoint import refuse_unread
from samplepool.workers.weights.hub_access import HubAccess
from samplepool.workers.weights.spooled import SpooledWeights

logger = logging.getLogger("samplepool")

_DRIVER = "the driver"  # Its name in errors.
_DRIVER_GRACE_SECONDS = 10  # The driver has this long to report a silent shard before it is blamed.
_LOADING_PATIENCE = 20  # Times heartbeat_timeout. A new process may be slow to answer at all.
_DYING_SECONDS = 1  # When a node goes, its workers die a moment before it does.


@dataclass(frozen=True, kw_only=True)
class _Shard:
    name: str
    actor: Actor
    stage: int
    rank: int
    node_id: str
    host: str


class RayReplica:
    """See `supervisor.Replica`. With `time_steps`, its start also fills in `timings`."""

    def __init__(
        self,
        *,
        model: ModelDescription,
        config: PoolConfig,
        placer: RoomFinder,
        stop: threading.Event,
        time_steps: bool,
    ) -> None:
        self.device_kind = ""
        self.cache_tokens = 0
        self.kv_blocks = 0
        self.driver_pid = 0
        self.shards: list[ShardStatus] = []
        self.timings: Sequence[tuple[int, float]] = ()
        self._model = model
        self._config = config
        self._placer = placer
        self._stop = stop
        self._time_steps = time_steps
        self._cleanup = ExitStack()
        self._node_ids: list[str] = []  # By shard.
        self._actors: dict[str, Actor] = {}  # The shards and the driver, by name.
        self._rpc: RpcClient | None = None  # To a driver on this node.

    def start(self, min_cache_tokens: int, weights: SpooledWeights | None) -> None:
        room = self._placer.reserve(self._check, self._cleanup)
        self._node_ids = room.node_ids
        stages = self._spawn_actors(room)
        if self._config.placement_group is not None:
            self._await_borrowed_room()
        shards = self._describe_shards(stages)
        self._progress = LoadProgress(name_shards(stages), self._config.load_timeout)
        spec = replace(
            self._model.shard_spec(self._config, self._placer.threads),
            stages_per_node=self._placer.stages_per_node,
            min_cache_tokens=min_cache_tokens,
            weights=weights,
        )
        infos = self._load_shards(shards, spec)
        limits = _scheduler_limits(self._config, spec, infos)
        self.device_kind = " and ".join(sorted({info.device_kind for info in infos}))
        self.kv_blocks = limits.num_blocks - 1  # Block 0 is kept for padding.
        self.cache_tokens = self.kv_blocks * limits.block_size

        self._start_driver(stages, limits)
        if self._time_steps:
            self.timings = self._await_driver(
                self._driver.time_steps.remote(spec.max_model_len - 1)
            )
        self._note_processes(shards, infos)

    def begin(self, epoch: int, control: Control) -> None:
        self._check()
        in_flight = self._config.steps_in_flight
        self._await_driver(
            self._driver.begin.remote(epoch=epoch, control=control, steps_in_flight=in_flight)
        )
        if self._node_ids[0] == ray.get_runtime_context().get_node_id():
            rpc = RpcClient(self._await_driver(self._driver.open_endpoint.remote()))
            self._cleanup.callback(rpc.close)
            # A process in a container of its own may share the node and not its sockets.
            self._rpc = None if rpc.broken else rpc

    def step(self, commands: Sequence[Command]) -> Report:
        self._check()
        timeout = self._config.step_timeout + _DRIVER_GRACE_SECONDS
        if self._rpc:
            call_all([self._rpc], commands)
            [report] = await_rpc_replies({_DRIVER: self._rpc}, self._actors, timeout, self._watch())
        else:
            report = self._await_driver(self._driver.step.remote(commands), timeout)
        assert isinstance(report, Report)
        return report

    def stage(self, control: Control | None) -> Callable[[], str | None]:
        calls = {}
        if ray.is_initialized():
            shards = (item for item in self._actors.items() if item[0] != _DRIVER)
            calls = {actor.stage_beside_steps.remote(control): name for name, actor in shards}

        def wait() -> str | None:
            try:
                problems = await_replies(calls, meanwhile=self._check)
            except (PoolError, RayGoneError):  # Its supervisor sees to that.
                return None
            named = zip(calls.values(), problems, strict=True)
            return next((f"{name} raised {problem}" for name, problem in named if problem), None)

        return wait

    def lost_nodes(self) -> list[str]:
        time.sleep(_DYING_SECONDS)
        return name_nodes(unreachable(self._node_ids)) if ray.is_initialized() else []

    def close(self) -> None:
        self._cleanup.close()

    def _spawn_actors(self, room: Room) -> list[list[Actor]]:
        """Returns the shards, by stage and rank. The driver goes beside the first."""
        shard_class = _actor_class(ShardActor)
        # The bundle holds the CPUs. A shard takes the rest itself, so that Ray shows it devices.
        resources = self._config.resources_per_shard or {}
        actors = [self._spawn(shard_class, room.group, one, resources) for one in room.bundles]
        size = self._config.shards
        stages = [actors[first : first + size] for first in range(0, len(actors), size)]
        self._driver = self._spawn(_actor_class(DriverActor), room.group, room.bundles[0], {})
        self._actors = {**name_shards(stages), _DRIVER: self._driver}
        return stages

    def _spawn(
        self, actor_class: Any, group: PlacementGroup, bundle: int, resources: dict[str, float]
    ) -> Actor:
        actor = actor_class.options(
            num_cpus=0,
            num_gpus=resources.get("GPU"),
            resources={name: amount for name, amount in resources.items() if name != "GPU"},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        ).remote()
        self._cleanup.callback(while_connected, ray.kill, actor)
        if resources.get("GPU"):
            actor.hide_other_gpus.remote()
        return actor

    def _await_borrowed_room(self) -> None:
        """The group's owner may be using what the shards ask for, and Ray would wait for ever."""
        timeout = self._config.placement_timeout
        deadline = time.monotonic() + timeout

        def check() -> None:
            self._check()
            if time.monotonic() > deadline:
                wanted = self._config.resources_per_shard or "a worker"
                problem = f"placement_group had no room within placement_timeout ({timeout:g} s)"
                raise NoRoomError(f"{problem}: each shard wants {wanted}; see gpus_per_shard")

        await_replies({one.pid.remote(): name for name, one in self._actors.items()}, None, check)

    def _describe_shards(self, stages: list[list[Actor]]) -> list[_Shard]:
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        return [
            _Shard(
                name=name,
                actor=actor,
                stage=number // self._config.shards,
                rank=number % self._config.shards,
                node_id=self._node_ids[number],
                host=hosts[self._node_ids[number]],
            )
            for number, (name, actor) in enumerate(name_shards(stages).items())
        ]

    def _load_shards(self, shards: list[_Shard], spec: ShardSpec) -> list[ShardInfo]:
        # Only a model from the hub has a revision.
        hub = None if spec.revision is None else HubAccess.of_this_process()
        loads = {}
        for stage in range(spec.stages):
            members = [shard for shard in shards if shard.stage == stage]
            peers = self._introduce(members)
            for shard in members:
                call = shard.actor.load.remote(
                    spec, stage=stage, rank=shard.rank, peers=peers, hub=hub
                )
                loads[call] = shard.name
        infos: list[ShardInfo] = self._await_starting(loads)
        refuse_unread(frozenset.intersection(*(info.unread for info in infos)))
        for warning in sorted({warning for info in infos for warning in info.warnings}):
            logger.warning("%s", warning)
        for advice in sorted({info.advice for info in infos if info.advice}):
            logger.getChild("advice").info("%s", advice)
        return infos

    def _introduce(self, stage: list[_Shard]) -> str | PeerAddresses | None:
        """How a stage's shards find each other: a region of shared memory, or their ports."""
        if len(stage) == 1:
            return None
        on_one_node = len({shard.node_id for shard in stage}) == 1
        if on_one_node and find_backend(self._config.backend, self._config.device).shares_memory:
            [region] = self._await_starting({stage[0].actor.create_region.remote(): stage[0].name})
            return str(region)
        calls = {shard.actor.listen.remote(shard.host): shard.name for shard in stage}
        return PeerAddresses(self._await_starting(calls), secrets.token_bytes(32))

    def _start_driver(self, stages: list[list[Actor]], limits: SchedulerLimits) -> None:
        use_sockets = len(stages) == 1 and len(set(self._node_ids)) == 1
        call = self._driver.start.remote(
            stages, limits, step_timeout=self._config.step_timeout, use_sockets=use_sockets
        )
        self._await_starting({call: _DRIVER})

    def _note_processes(self, shards: list[_Shard], infos: list[ShardInfo]) -> None:
        calls = {actor.pid.remote(): name for name, actor in self._actors.items()}
        *shard_pids, self.driver_pid = self._await_starting(calls)
        self.shards = [
            ShardStatus(
                rank=shard.rank,
                pid=pid,
                threads=self._placer.threads,
                weight_bytes=info.weight_bytes,
                stage=shard.stage,
                node_id=shard.node_id,
                host=shard.host,
            )
            for shard, pid, info in zip(shards, shard_pids, infos, strict=True)
        ]

    def _await_starting(self, replies: dict[Reply, str]) -> list[Any]:
        watch = self._watch(_LOADING_PATIENCE)

        def meanwhile() -> None:
            watch()
            self._progress.poll()

        return await_replies(replies, meanwhile=meanwhile)

    def _await_driver(self, reply: Reply, timeout: float | None = None) -> Any:
        return await_replies({reply: _DRIVER}, timeout, self._watch())[0]

    def _watch(self, patience: int = 1) -> Callable[[], None]:
        """What to do during a wait: notice a stop, and an actor that has died or frozen."""
        heartbeat = Heartbeat(self._actors, patience * self._config.heartbeat_timeout)

        def meanwhile() -> None:
            self._check()
            heartbeat.poll()

        return meanwhile

    def _check(self) -> None:
        if not ray.is_initialized():  # Any other call would quietly start a new Ray.
            raise RayGoneError("Ray was shut down while the pool was open")
        if self._stop.is_set():
            raise PoolError("the replica was stopped")


def _actor_class(plain_class: type) -> Any:
    """It gains a few methods. Those in a group have its thread, and so run during a step."""

    @ray.method(concurrency_group="weights")
    def stage_beside_steps(self: ShardActor, control: Control | None) -> str | None:
        return self.stage_weights(control)

    @ray.method(concurrency_group="ping")
    def activity(self: object) -> ShardActivity:
        return own_activity()

    @ray.method(concurrency_group="ping")
    def pid(self: object) -> int:
        return os.getpid()

    def hide_other_gpus(self: object) -> None:
        """Trainers often tell Ray not to, and every shard would then take the node's first GPU."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(map(str, ray.get_gpu_ids())))

    added: list[Any] = [pid, activity, hide_other_gpus, stage_beside_steps]
    methods = {method.__name__: method for method in added}
    extended = type(plain_class.__name__, (plain_class,), methods)
    # Task events would cost each step a message to the head.
    options: Any = {"concurrency_groups": {"ping": 1, "weights": 1}, "enable_task_events": False}
    return ray.remote(**options)(extended)


def _scheduler_limits(
    config: PoolConfig, spec: ShardSpec, infos: list[ShardInfo]
) -> SchedulerLimits:
    return SchedulerLimits.of_shards(
        spec,
        infos,
        prefix_caching=config.enable_prefix_caching,
        speculation=_speculation(config.speculative_config, spec, infos),
    )


def _speculation(
    asked: SpeculativeConfig | None, spec: ShardSpec, infos: list[ShardInfo]
) -> PromptLookup | DraftModelLimits | None:
    if asked is None:
        return None
    if spec.draft is None:
        return PromptLookup(
            max_drafts=asked.num_speculative_tokens,
            shortest_match=asked.prompt_lookup_min,
            longest_match=asked.prompt_lookup_max,
        )
    cost = asked.relative_cost
    if cost is None:  # A step of few tokens takes as long as reading the weights.
        draft_bytes = sum(info.draft_weight_bytes for info in infos)
        cost = draft_bytes / sum(info.weight_bytes for info in infos)
    step_tokens = min(info.cheap_step_tokens for info in infos)
    if "num_speculative_tokens" in asked.model_fields_set:
        step_tokens = max(step_tokens, 1 + asked.num_speculative_tokens)
    return DraftModelLimits(
        max_drafts=asked.num_speculative_tokens,
        max_step_tokens=asked.max_step_tokens or step_tokens,
        max_length=spec.draft.max_model_len,
        cost=cost,
    )
