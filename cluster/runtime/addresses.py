"""Which cluster an address stands for, and whether this process could join it.

Ray tries an address for minutes before it gives up, so what can be told sooner is checked here.
"""

import os
import socket
from typing import NamedTuple

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime import ray_internals
from samplepool.sampling.errors import InvalidParameterError

_CONNECT_SECONDS = 4  # Enough for TCP's third try, if packets are lost.
_RUN_ON_A_NODE = (
    "run this on one of the cluster's nodes, for example with `ray job submit`, "
    "and give the address as auto or as the head's HOST:PORT (6379 by default)"
)


class ClusterHead(NamedTuple):
    address: str  # As HOST:PORT.
    is_loopback: bool  # It runs on this machine, and no other can reach it.


def cluster_address(address: str | None) -> str | None:
    """The cluster that `address` or else RAY_ADDRESS names, or None for a local Ray.

    Raises InvalidParameterError for a URL, such as Ray Client's.
    """
    variable = os.environ.get("RAY_ADDRESS")
    # As in Ray, the variable also says what `auto` stands for.
    uses_variable = not address or (address == "auto" and variable not in (None, "", "local"))
    chosen = variable if uses_variable else address
    _refuse_url(chosen, "RAY_ADDRESS=" if uses_variable else "")
    return None if chosen in ("", "local") else chosen


def refuse_ray_client(address: str | None) -> None:
    """A pool opens sockets to its nodes and reads Ray's own tables, which a client cannot do."""
    _refuse_url(address, "")
    if ray_internals.is_client_connected():
        problem = "this process is connected by Ray Client (ray://), which samplepool cannot use"
        raise PoolError(f"{problem}; {_RUN_ON_A_NODE}")


def find_head(address: str) -> ClusterHead:
    """Raises ConnectionError or ValueError if nothing listens there, or no node runs here."""
    found = ray_internals.address_of_auto() if address == "auto" else address
    if found is None or found == "local":
        raise ConnectionError("RAY_ADDRESS=local names no running cluster")
    local_heads = ray_internals.heads_on_this_machine()
    if not local_heads:
        _require_listener(found)
        raise ConnectionError(f"no Ray node runs on this machine; {_RUN_ON_A_NODE}")
    numeric = found.replace("localhost:", "127.0.0.1:")
    # Ray would look for such a head at the outward address, where it does not listen.
    is_loopback = numeric.startswith("127.") and numeric in local_heads
    head = numeric if is_loopback else ray_internals.canonical_address(found)
    _require_listener(head)
    return ClusterHead(head, is_loopback)


def _refuse_url(address: str | None, origin: str) -> None:
    if address and "://" in address:
        owner = "Ray's dashboard" if address.startswith("http") else "Ray Client"
        problem = f"{origin}{address[:100]!r} is for {owner}, which samplepool cannot use"
        raise InvalidParameterError("address", f"{problem}; {_RUN_ON_A_NODE}")


def _require_listener(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise ValueError("the address should be auto or HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"nothing answers at {address}: {error.strerror or error}") from None
