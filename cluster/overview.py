"""The state of a cluster's pools, for people to read."""

from collections.abc import Iterator
from contextlib import closing

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus
from samplepool.cluster.ray_session import SESSION
from samplepool.cluster.sharing import Link, published


def statuses(name: str | None, address: str | None) -> list[PoolStatus]:
    found = []
    with SESSION.joined(address):
        for box in [box for box, pool in published().items() if name in (None, pool)]:
            with closing(Link(box)) as link:
                found.append(link.status())
    if not found:
        raise PoolError(f"no pool{'' if name is None else f' named {name!r}'} runs on this cluster")
    return found


def describe(pool: PoolStatus) -> Iterator[str]:
    state = "ready" if pool.ready else f"not ready ({pool.error})"
    yield f"{pool.name}: {pool.model}, {state}, {pool.running} running, {pool.waiting} waiting"
    for replica in pool.replicas:
        load = (
            f"{replica.running} running, {replica.kv_blocks_in_use} of {replica.kv_blocks} blocks"
        )
        detail = f"{replica.device_kind}, {load}" if replica.shards else replica.error or "loading"
        yield f"  replica {replica.number}: {replica.state}, {replica.restarts} restarts, {detail}"
        for number, shard in enumerate(replica.shards):
            node = f"{shard.host} ({shard.node_id[:8]})"
            yield (
                f"    shard {number}: stage {shard.stage}, node {node}, pid {shard.pid}, "
                f"{shard.threads} threads, {shard.weight_bytes / 2**20:.0f} MiB of weights"
            )
