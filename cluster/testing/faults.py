"""Break a pool's workers on purpose, to test what is built on it.

Each function raises InvalidParameterError if that replica or shard is not running.
"""

import os
import signal
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.outputs import ReplicaStatus, ShardStatus
from samplepool.cluster.pool import Pool
from samplepool.sampling.errors import InvalidParameterError


def kill_shard(pool: Pool, replica: int = 0, shard: int = 0) -> None:
    """Send SIGKILL. Shards are numbered through the stages."""
    victim = _shard(pool, replica, shard)
    _send_signal(victim, victim.pid, signal.SIGKILL)


def freeze_shard(pool: Pool, replica: int = 0, shard: int = 0) -> None:
    """Send SIGSTOP. It stops answering and does not die, like a process on a stuck device."""
    victim = _shard(pool, replica, shard)
    _send_signal(victim, victim.pid, signal.SIGSTOP)


def kill_driver(pool: Pool, replica: int = 0) -> None:
    """Send SIGKILL."""
    status = _running(pool, replica)
    assert status.driver_pid
    _send_signal(status.shards[0], status.driver_pid, signal.SIGKILL)


def _running(pool: Pool, replica: int) -> ReplicaStatus:
    for status in pool.status().replicas:
        if status.number == replica and status.shards:
            return status
    raise InvalidParameterError("replica", f"{replica} is not running")


def _shard(pool: Pool, replica: int, shard: int) -> ShardStatus:
    shards = _running(pool, replica).shards
    if shard not in range(len(shards)):
        raise InvalidParameterError("shard", f"should be 0 to {len(shards) - 1}")
    return shards[shard]


def _send_signal(place: ShardStatus, pid: int, number: int) -> None:
    """Send a signal to the process `pid` on the node of the shard `place`."""
    if place.host.startswith("127."):
        os.kill(pid, number)
        return
    task: Any = ray.remote(lambda: os.kill(pid, number))
    there = NodeAffinitySchedulingStrategy(place.node_id, soft=False)
    ray.get(task.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote())
