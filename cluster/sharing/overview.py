"""The state of a cluster's pools, for people to read."""

from collections.abc import Iterator
from contextlib import closing

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus, ReplicaStatus
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing.broker import published_pools
from samplepool.cluster.sharing.connected_client import ConnectedClient


def statuses(name: str | None, address: str | None) -> Iterator[tuple[str, PoolStatus | PoolError]]:
    """Each pool's name and its status, or why it gives none. Without a `name`, of all pools."""
    with SESSION.joined(address):
        pools = {broker: pool for broker, pool in published_pools().items() if name in (None, pool)}
        if not pools:
            named = "" if name is None else f" named {name!r}"
            raise PoolError(f"no pool{named} runs there")
        for broker, pool in pools.items():
            try:
                with closing(ConnectedClient(broker)) as client:
                    yield pool, client.status()
            except PoolError as error:
                yield pool, error


def describe(pool: PoolStatus) -> Iterator[str]:
    """A line for the pool, and one for each replica and shard."""
    state = "ready" if pool.ready else f"not ready ({pool.error})"
    if pool.paused:
        state += ", paused"
    yield f"{pool.name}: {pool.model}, {state}, {pool.running} running, {pool.waiting} waiting"
    has_groups = any(replica.group != "0" for replica in pool.replicas)
    for replica in pool.replicas:
        yield from _describe_replica(replica, has_groups)


def _describe_replica(replica: ReplicaStatus, show_group: bool) -> Iterator[str]:
    name = f"replica {replica.number}"
    if show_group:
        name += f" of group {replica.group}"
    if replica.shards:
        blocks = f"{replica.kv_blocks_in_use} of {replica.kv_blocks} blocks"
        detail = f"{replica.device_kind}, {replica.running} running, {blocks}"
    else:
        detail = replica.error or "loading"
    yield f"  {name}: {replica.state}, {replica.restarts} restarts, {detail}"
    for number, shard in enumerate(replica.shards):
        node = f"{shard.host} ({shard.node_id[:8]})"
        yield (
            f"    shard {number}: stage {shard.stage}, node {node}, pid {shard.pid}, "
            f"{shard.threads} threads, {shard.weight_bytes / 2**20:.0f} MiB of weights"
        )
