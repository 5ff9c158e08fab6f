"""Find the hosts of a TPU slice. Its chips work only when all of its hosts take part."""

from collections import defaultdict
from collections.abc import Mapping, Set

_NAME, _WORKER = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"


def whole_slices(
    labels: Mapping[str, Mapping[str, str]], usable: Set[str], hosts: int, count: int
) -> list[str] | None:
    """The nodes of `count` slices that have `hosts` hosts, all usable. Each is in its own order."""
    slices: dict[str, dict[str, str]] = defaultdict(dict)
    for node, own in labels.items():
        if _NAME in own:
            slices[own[_NAME]][own.get(_WORKER, node)] = node
    workers = [str(number) for number in range(hosts)]
    found = [
        [nodes[worker] for worker in workers]
        for _, nodes in sorted(slices.items())
        if {*nodes} == {*workers} and {*nodes.values()} <= usable
    ]
    return [node for nodes in found[:count] for node in nodes] if len(found) >= count else None
