"""The state of a cluster's pools, for people to read."""

from collections.abc import Iterator
from contextlib import closing

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing.broker import published
from samplepool.cluster.sharing.connected_client import Link


def statuses(name: str | None, address: str | None) -> Iterator[tuple[str, PoolStatus | PoolError]]:
    """Each pool's name and its status, or why it gives none."""
    with SESSION.joined(address):
        pools = {box: pool for box, pool in published().items() if name in (None, pool)}
        if not pools:
            raise PoolError(f"no pool{'' if name is None else f' named {name!r}'} runs there")
        for box, pool in pools.items():
            try:
                with closing(Link(box)) as link:
                    yield pool, link.status()
            except PoolError as error:
                yield pool, error


def describe(pool: PoolStatus) -> Iterator[str]:
    state = "ready" if pool.ready else f"not ready ({pool.error})"
    yield f"{pool.name}: {pool.model}, {state}, {pool.running} running, {pool.waiting} waiting"
    grouped = any(replica.group != "0" for replica in pool.replicas)
    for replica in pool.replicas:
        name = f"replica {replica.number}{f' of group {replica.group}' * grouped}"
        load = (
            f"{replica.running} running, {replica.kv_blocks_in_use} of {replica.kv_blocks} blocks"
        )
        detail = f"{replica.device_kind}, {load}" if replica.shards else replica.error or "loading"
        yield f"  {name}: {replica.state}, {replica.restarts} restarts, {detail}"
        for number, shard in enumerate(replica.shards):
            node = f"{shard.host} ({shard.node_id[:8]})"
            yield (
                f"    shard {number}: stage {shard.stage}, node {node}, pid {shard.pid}, "
                f"{shard.threads} threads, {shard.weight_bytes / 2**20:.0f} MiB of weights"
            )
