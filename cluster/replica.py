"""One copy of the model on Ray: a placement group, its shard actors and a driver actor."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.driver import Driver
from samplepool.cluster.errors import PoolError
from samplepool.cluster.messages import Admit, Release, Report
from samplepool.cluster.model import Model
from samplepool.cluster.outputs import ShardStatus
from samplepool.cluster.placement import reserve
from samplepool.cluster.ray_session import while_connected
from samplepool.cluster.remote import Actor, RemoteShards, await_replies, by_shard
from samplepool.cluster.scheduler import Limits, Scheduler
from samplepool.cluster.speculation import Lookup
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.actor import ShardActor
from samplepool.workers.messages import ShardInfo, ShardSpec

_DRIVER_GRACE = 10  # Seconds in which the driver can report a silent shard before it is blamed.


class DriverActor:
    def start(self, shards: Sequence[Actor], limits: Limits, timeout: float, in_flight: int) -> int:
        self._driver = Driver(Scheduler(limits), RemoteShards(shards, timeout), in_flight)
        return os.getpid()

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        return self._driver.step(commands)


class Replica:
    def __init__(self, model: Model, config: PoolConfig, own_ray: bool) -> None:
        self._timeout = config.step_timeout + _DRIVER_GRACE
        with ExitStack() as cleanup:
            group, threads = reserve(config, own_ray, cleanup)
            ranks = range(config.tensor_parallel_size)
            actors = [_spawn(ShardActor, group, rank, cleanup) for rank in ranks]
            self._driver = _spawn(DriverActor, group, 0, cleanup)

            spec = model.shard_spec(config, threads)
            infos = _load(actors, spec)
            limits = Limits(
                config.max_num_seqs,
                config.max_num_batched_tokens,
                infos[0].block_size,
                min(info.num_blocks for info in infos),
                config.enable_prefix_caching,
                spec.max_logits,
                _lookup(config),
            )
            self.kv_blocks = limits.num_blocks - 1
            self.device_kind = infos[0].device_kind
            self.max_model_len = _fit_context(model, config, limits)
            calls = by_shard([actor.pid.remote() for actor in actors])
            pacing = config.step_timeout, config.max_steps_in_flight
            calls[self._driver.start.remote(actors, limits, *pacing)] = "the driver"
            *pids, self.driver_pid = await_replies(calls)
            self.shards = [
                ShardStatus(rank, pid, threads, info.weight_bytes)
                for rank, pid, info in zip(ranks, pids, infos, strict=True)
            ]
            self._cleanup = cleanup.pop_all()

    def step(self, commands: Sequence[Admit | Release]) -> Report:
        if not ray.is_initialized():  # Any other call would quietly start a new Ray.
            raise PoolError("Ray was shut down while the pool was open")
        call = {self._driver.step.remote(commands): "the driver"}
        report: Report = await_replies(call, self._timeout)[0]
        return report

    def close(self) -> None:
        self._cleanup.close()


def _spawn(kind: type, group: Any, bundle: int, cleanup: ExitStack) -> Actor:
    # The bundle holds the CPUs. Task events would cost each step a message to the head.
    remote: Any = ray.remote(kind)
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
    actor = remote.options(
        num_cpus=0, enable_task_events=False, scheduling_strategy=strategy
    ).remote()
    cleanup.callback(while_connected, ray.kill, actor)
    return actor


def _load(actors: Sequence[Actor], spec: ShardSpec) -> list[ShardInfo]:
    region = None
    if len(actors) > 1:
        [region] = await_replies(by_shard([actors[0].create_region.remote()]))
    loads = [actor.load.remote(spec, rank, region) for rank, actor in enumerate(actors)]
    return await_replies(by_shard(loads))


def _lookup(config: PoolConfig) -> Lookup | None:
    if (asked := config.speculative_config) is None:
        return None
    return Lookup(asked.num_speculative_tokens, asked.prompt_lookup_min, asked.prompt_lookup_max)


def _fit_context(model: Model, config: PoolConfig, limits: Limits) -> int:
    """The longest request. One must always fit in the cache alone, or it could never finish."""
    cache_tokens = (limits.num_blocks - 1) * limits.block_size
    if config.max_model_len is not None and config.max_model_len > cache_tokens:
        problem = f"{config.max_model_len} is more than the KV cache's {cache_tokens} tokens"
        raise InvalidParameterError("max_model_len", f"{problem}; raise kv_cache_tokens")
    return min(model.max_model_len, cache_tokens)
