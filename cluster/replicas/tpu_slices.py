"""Find the hosts of a TPU slice. Its chips work only when all of its hosts take part."""

from collections import defaultdict
from collections.abc import Mapping, Set

_SLICE_LABEL = "ray.io/tpu-slice-name"
_WORKER_LABEL = "ray.io/tpu-worker-id"


def whole_slices(
    labels: Mapping[str, Mapping[str, str]], usable: Set[str], hosts: int, count: int
) -> list[str] | None:
    """The nodes of `count` slices that have `hosts` hosts, all usable. Each is in its own order.

    `labels` has each node's Ray labels. Returns None if there are too few such slices.
    """
    slices: dict[str, dict[str, str]] = defaultdict(dict)  # Each one's nodes, by worker id.
    for node_id, own in labels.items():
        if _SLICE_LABEL in own:
            slices[own[_SLICE_LABEL]][own.get(_WORKER_LABEL, node_id)] = node_id
    worker_ids = [str(number) for number in range(hosts)]
    found = [
        [nodes[worker_id] for worker_id in worker_ids]
        for _, nodes in sorted(slices.items())
        if set(nodes) == set(worker_ids) and set(nodes.values()) <= usable
    ]
    if len(found) < count:
        return None
    return [node_id for nodes in found[:count] for node_id in nodes]
