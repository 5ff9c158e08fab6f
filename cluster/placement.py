"""Reserve room for one replica's shards, all on one node so that they can share memory."""

from contextlib import ExitStack
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.ray_session import while_connected

_TOKEN_CPU = 0.001


def reserve(config: PoolConfig, own_ray: bool, cleanup: ExitStack) -> tuple[Any, int]:
    """A ready placement group with a bundle for each shard, and each shard's thread count."""
    shards = config.tensor_parallel_size
    # Our own Ray has no other tenant, and must run more shards than it has cores. On someone's
    # cluster we leave half of the node to their other work.
    share = ray.cluster_resources().get("CPU", 1) if own_ray else _most_free_cpus() / 2
    threads = config.cpus_per_shard or max(int(share // shards), 1)
    bundles = [{"CPU": _TOKEN_CPU if own_ray else threads} for _ in range(shards)]
    group = placement_group(bundles, strategy="STRICT_PACK")
    cleanup.callback(while_connected, remove_placement_group, group)
    # Short waits, since Ctrl-C cannot interrupt one.
    if not any(group.wait(1) for _ in range(max(round(config.placement_timeout), 1))):
        raise PoolError(
            f"no node had room within placement_timeout ({config.placement_timeout:g} s): wanted "
            f"{shards * threads} CPUs on one node ({threads} for each of {shards} shards), "
            f"available {_most_free_cpus():g}"
        )
    return group, threads


def _most_free_cpus() -> float:
    return max((free.get("CPU", 0) for free in available_resources_per_node().values()), default=0)
