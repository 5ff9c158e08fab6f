"""The state of running pools, for people to read."""

import logging
from collections.abc import Iterator
from contextlib import closing

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import PoolStatus, ReplicaStatus
from samplepool.cluster.runtime.addresses import cluster_address
from samplepool.cluster.runtime.ray_internals import heads_on_this_machine, without_uv_hook
from samplepool.cluster.runtime.session import SESSION
from samplepool.cluster.sharing.connected_client import ConnectedClient
from samplepool.cluster.sharing.listing import ListedPool, published_pools
from samplepool.cluster.sharing.status_socket import local_pools

logger = logging.getLogger("samplepool")

NamedStatus = tuple[str, PoolStatus | PoolError]  # The error says why the pool gives no status.


def statuses(name: str | None, address: str | None) -> Iterator[NamedStatus]:
    """Of the pools with that `name`, or else of all. Raises PoolError if there is none.

    Without an address, they are this user's on this machine, and those of the machine's cluster.
    """
    address = cluster_address(address) or "auto"
    local = [pool for pool in local_pools() if address in ("auto", pool.ray_address)]
    found = [(pool.name, pool.status) for pool in local if name in (None, pool.name)]
    if not local:
        found += _on_cluster(name, address)
    elif address == "auto":
        found += _on_other_clusters(name, {pool.ray_address for pool in local})
    if not found:
        named = "" if name is None else f" named {name!r}"
        raise PoolError(f"no pool{named} runs there")
    yield from found


def _on_other_clusters(name: str | None, private: set[str | None]) -> Iterator[NamedStatus]:
    """This machine may be a cluster's node as well as run private Rays."""
    for address in sorted(heads_on_this_machine() - private):
        try:
            yield from _on_cluster(name, address)
        except PoolError as error:  # It may be another user's, or a container's.
            logger.warning("%s", error)


def _on_cluster(name: str | None, address: str) -> Iterator[NamedStatus]:
    # No worker is started from here, so none needs an environment.
    with without_uv_hook(), SESSION.joined(address):
        for listing, pool in published_pools().items():
            if name not in (None, pool):
                continue
            try:
                with closing(ConnectedClient(ListedPool(listing))) as client:
                    yield pool, client.status()
            except PoolError as error:
                yield pool, error


def describe(pool: PoolStatus) -> Iterator[str]:
    """A line for the pool, and more for its weights, adapters, replicas, shards and recent work."""
    state = "ready" if pool.ready else f"not ready ({pool.error})"
    if pool.degraded:
        healthy = sum(replica.state == "healthy" for replica in pool.replicas)
        state = f"degraded ({healthy} of {pool.wanted_replicas} replicas are healthy)"
    if pool.paused:
        state += ", paused"
    if pool.asleep:
        state += ", asleep"
    yield f"{pool.name}: {pool.model}, {state}, {pool.running} running, {pool.waiting} waiting"
    if pool.weight_version is not None:
        yield f"  weights: version {pool.weight_version}"
    for name, version in pool.loras.items():
        yield f"  adapter {name}: version {version}"
    has_groups = any(replica.group != "0" for replica in pool.replicas)
    for replica in pool.replicas:
        yield from _describe_replica(replica, has_groups)
    yield f"  last minute: {_describe_activity(pool)}"
    yield f"  versions: {', '.join(f'{name} {one}' for name, one in sorted(pool.versions.items()))}"


def _describe_activity(pool: PoolStatus) -> str:
    rate = f"{pool.tokens_per_second:.1f} tokens/s"
    median = pool.time_to_first_token_p50
    tail = pool.time_to_first_token_p99
    if median is None or tail is None:
        return f"{rate}, and no first tokens"
    return f"{rate}, first token after {median * 1000:.0f} ms (median), {tail * 1000:.0f} ms (P99)"


def _describe_replica(replica: ReplicaStatus, show_group: bool) -> Iterator[str]:
    name = f"replica {replica.number}"
    if show_group:
        name += f" of group {replica.group}"
    if replica.shards:
        blocks = f"{replica.kv_blocks_in_use} of {replica.kv_blocks} blocks"
        detail = f"{replica.device_kind}, {replica.running} running, {blocks}"
        if replica.error:
            detail += f"; {replica.error}"
    else:
        detail = replica.error or "loading"
    yield f"  {name}: {replica.state}, {replica.restarts} restarts, {detail}"
    if replica.last_loss not in (None, replica.error):
        yield f"    last restart: {replica.last_loss}"
    for number, shard in enumerate(replica.shards):
        node = f"{shard.host} ({shard.node_id[:8]})"
        yield (
            f"    shard {number}: stage {shard.stage}, node {node}, pid {shard.pid}, "
            f"{shard.threads} threads, {shard.weight_bytes / 2**20:.0f} MiB of weights"
        )
