"""Questions about a cluster's nodes: which have room for a bundle, and which still answer."""

import math
import socket
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ray

Resources = Mapping[str, float]
Node = Mapping[str, Any]  # As ray.nodes() describes one.

_CONNECT_SECONDS = 2
_ROUNDING = 1e-9  # Ray's amounts are floats, and 0.3 / 0.1 is just under 3.


class DrainingNode(NamedTuple):
    name: str
    has_deadline: bool  # As after a spot machine's notice.


def alive_nodes() -> dict[str, Node]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def name_nodes(node_ids: Iterable[str]) -> list[str]:
    """As people know them. Ray remembers dead ones too."""
    nodes = {node["NodeID"]: node for node in ray.nodes()}

    def name(node_id: str) -> str:
        if node := nodes.get(node_id):
            return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node_id[:8]})"
        return node_id[:8]

    return list(map(name, sorted(node_ids)))


def unreachable(node_ids: Iterable[str]) -> set[str]:
    """The nodes that are dead or cut off. Ray itself takes up to a minute to notice."""
    nodes = alive_nodes()
    lost = set()
    for node_id in set(node_ids):
        try:
            address = nodes[node_id]["NodeManagerAddress"], nodes[node_id]["NodeManagerPort"]
            socket.create_connection(address, _CONNECT_SECONDS).close()
        except (KeyError, OSError):
            lost.add(node_id)
    return lost


def bundles_that_fit(bundle: Resources, available: Resources) -> int:
    return min(
        math.floor(available.get(name, 0) / amount + _ROUNDING) for name, amount in bundle.items()
    )


def choose_nodes(
    bundle: Resources, count: int, free: Mapping[str, Resources], ours: Mapping[str, int]
) -> list[str] | None:
    """A node for each of `count` bundles, or None if they do not all fit.

    Each goes where the pool has least already, by the counts in `ours`; then where most is free.
    """
    room = {node: bundles_that_fit(bundle, available) for node, available in free.items()}
    chosen: list[str] = []

    def preference(node: str) -> tuple[int, int]:
        return ours.get(node, 0) + chosen.count(node), -room[node]

    for _ in range(count):
        fitting = [node for node in room if room[node] > chosen.count(node)]
        if not fitting:
            return None
        chosen.append(min(fitting, key=preference))
    return chosen
