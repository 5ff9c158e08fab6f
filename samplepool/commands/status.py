"""samplepool status"""

import json
from typing import Annotated

import typer

from samplepool.cluster.errors import PoolError
from samplepool.commands.common import ClusterAddress, printable


def status(
    name: Annotated[str | None, typer.Argument(help="A pool's name; by default all pools.")] = None,
    address: ClusterAddress = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a pool.")] = False,
) -> None:
    """Show the replicas, shards, nodes, load and restarts of running pools."""
    from samplepool.cluster.openai.shapes import as_json_data
    from samplepool.cluster.sharing import overview

    unready = []
    for pool_name, pool in overview.statuses(name, address):
        if isinstance(pool, PoolError):
            facts = {"name": pool_name, "ready": False, "error": str(pool)}
            lines = [json.dumps(facts) if as_json else f"{pool_name}: not ready ({pool})"]
        else:
            lines = [json.dumps(as_json_data(pool))] if as_json else list(overview.describe(pool))
        print(*map(printable, lines), sep="\n", flush=True)
        if isinstance(pool, PoolError) or not pool.ready:
            unready.append(pool_name)
    if unready:
        raise PoolError(f"the pool {unready[0]!r} cannot serve now")
