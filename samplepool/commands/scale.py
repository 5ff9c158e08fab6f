"""samplepool scale"""

from typing import Annotated

import typer

from samplepool.commands.common import ClusterAddress, printable, stderr


def scale(
    name: Annotated[str, typer.Argument(help="The pool's name.")],
    replicas: Annotated[int, typer.Argument(help="How many replicas it should have.")],
    group: Annotated[str | None, typer.Option(help="In a mixed pool, the group to change.")] = None,
    wait: Annotated[bool, typer.Option(help="Return only when the change is complete.")] = True,
    address: ClusterAddress = None,
) -> None:
    """Change the number of a running pool's replicas. Those that go finish their requests first."""
    from samplepool.cluster.pool import Pool

    with Pool.connect(name, address=address) as pool:
        pool.scale(replicas, wait=wait, group=group)
        status = pool.status()
    healthy = sum(replica.state == "healthy" for replica in status.replicas)
    stderr.print(printable(f"{name}: {healthy} of {status.wanted_replicas} replicas are healthy"))
