"""samplepool stop"""

from typing import Annotated

import typer

from samplepool.commands.common import ClusterAddress, printable, stderr


def stop(
    name: Annotated[str, typer.Argument(help="The pool's name.")], address: ClusterAddress = None
) -> None:
    """End a detached pool. Its unfinished requests fail."""
    from samplepool.cluster.runtime.session import SESSION
    from samplepool.cluster.sharing.listing import ListedPool

    # It needs no answer from the pool, so it also ends one that hangs or cannot start.
    with SESSION.joined(address):
        ListedPool.named(name).shut_down()
    stderr.print(printable(f"The pool {name!r} has ended"))
