"""Reserve room for a replica. A stage's shards share a node, unless no node is that large."""

import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import NoRoomError
from samplepool.cluster.replicas.tpu_slices import whole_slices
from samplepool.cluster.runtime.session import while_connected
from samplepool.sampling.cpu.team import usable_cores

Resources = Mapping[str, float]
Group = Any  # A Ray placement group.
Node = Mapping[str, Any]  # As ray.nodes() describes one.

_TOKEN_CPU = 0.001
_POLL_SECONDS = 0.25
_PINNED_SECONDS = 5  # A chosen node that takes longer was taken by someone else, or is gone.
_PROBE_SECONDS = 2
_SLICE_PAUSE_SECONDS = 1


def unreachable(node_ids: Iterable[str]) -> set[str]:
    """The nodes that are dead or cut off. Ray itself takes up to a minute to notice."""
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    lost = set()
    for node_id in set(node_ids):
        try:
            address = nodes[node_id]["NodeManagerAddress"], nodes[node_id]["NodeManagerPort"]
            socket.create_connection(address, _PROBE_SECONDS).close()
        except (KeyError, OSError):
            lost.add(node_id)
    return lost


def plan(
    bundle: Resources, count: int, free: Mapping[str, Resources], ours: Mapping[str, int]
) -> list[str] | None:
    """A node for each of `count` bundles: of those with room, the one that has least of ours."""
    room = {
        node: min(math.floor(left.get(name, 0) / size + 1e-9) for name, size in bundle.items())
        for node, left in free.items()
    }
    chosen: list[str] = []
    for _ in range(count):
        fitting = [node for node in room if room[node] > chosen.count(node)]
        if not fitting:
            return None
        chosen.append(min(fitting, key=lambda n: (ours.get(n, 0) + chosen.count(n), -room[n])))
    return chosen


class Bookings:
    """What all the groups of one pool want and hold."""

    def __init__(self, configs: Sequence[PoolConfig]) -> None:
        self.configs = configs
        self.lock = threading.Lock()  # One replica at a time, so that each sees the others.
        self.held: dict[Group, list[tuple[str, Resources]]] = {}  # Each shard's node and share.


class Placer:
    def __init__(self, config: PoolConfig, own_ray: bool, bookings: Bookings) -> None:
        self._config, self._bookings = config, bookings
        cpus = [free["CPU"] for free in available_resources_per_node().values() if free.get("CPU")]
        stages = sum(x.data_parallel_size * x.pipeline_parallel_size for x in bookings.configs)
        self.stages_per_node = math.ceil(stages / max(len(cpus), 1))
        # Our own Ray has no other tenant, and must run more shards than it has cores. On someone's
        # cluster we leave half of a node to their other work.
        share = _own_cores() if own_ray else _share(cpus, stages)
        fair = int(share / self.stages_per_node / config.shards) if config.device == "cpu" else 1
        self.threads = config.cpus_per_shard or max(fair, 1)
        self._per_shard: Resources = {
            "CPU": _TOKEN_CPU if own_ray else self.threads,
            **(config.resources_per_shard or {}),
        }
        self._per_stage = self._bundles(config.shards)[0]
        self._spans_slice = config.device == "tpu" and config.shards > 1

    def reserve(self, check: Callable[[], None], cleanup: ExitStack) -> tuple[Group, list[str]]:
        """A ready group, and each shard's node. `check` may raise.

        The group has a bundle for each stage, or for each shard if the stages had to be split.
        """
        deadline, held = time.monotonic() + self._config.placement_timeout, self._bookings.held
        while True:
            group, together = self._request_planned(check)
            if group:
                break
            # A request that names no node is also what tells an autoscaler to add one.
            group = self._request(together, None, check, max(deadline - time.monotonic(), 1))
            if group and not self._spans_slice:
                break
            if group:  # There are hosts enough by now, but these may be of different slices.
                del held[group]
                remove_placement_group(group)
                time.sleep(_SLICE_PAUSE_SECONDS)
            if not group or time.monotonic() > deadline:
                raise NoRoomError(self._shortage())
        cleanup.callback(while_connected, remove_placement_group, group)
        cleanup.callback(held.pop, group)
        return group, [node for node, _ in held[group]]

    def _request_planned(self, check: Callable[[], None]) -> tuple[Group | None, int]:
        """A group on the best nodes, if they have room now; and the shards in each bundle."""
        with self._bookings.lock:
            check()
            alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
            totals = {node: about["Resources"] for node, about in alive.items()}
            # With no node for even one shard, ask for whole stages: the nodes to come may be large.
            fits_shard = plan(self._per_shard, 1, totals, {})
            fits_stage = plan(self._per_stage, 1, totals, {})
            apart = self._spans_slice or (fits_shard and not fits_stage)
            together = 1 if apart else self._config.shards
            nodes = self._plan(together, alive)
            group = self._request(together, nodes, check, _PINNED_SECONDS) if nodes else None
            return group, together

    def _bundles(self, together: int) -> list[dict[str, float]]:
        count = self._config.pipeline_parallel_size * self._config.shards // together
        return [{n: size * together for n, size in self._per_shard.items()} for _ in range(count)]

    def _plan(self, together: int, alive: Mapping[str, Node]) -> list[str] | None:
        """A node for each bundle of this many shards."""
        held = [shard for shards in list(self._bookings.held.values()) for shard in shards]

        def unbooked(node: str, name: str) -> float:
            total: float = alive[node]["Resources"].get(name, 0)
            return total - sum(share.get(name, 0) for where, share in held if where == node)

        # Ray's figures lag, and may not show yet what we have just reserved.
        free = {
            node: {name: min(left.get(name, 0), unbooked(node, name)) for name in self._per_shard}
            for node, left in available_resources_per_node().items()
            if node in alive
        }
        # A node that another group depends on counts as taken, whichever of them comes first.
        theirs = {name for x in self._bookings.configs for name in x.resources_per_shard or ()}
        theirs -= {*self._per_shard}
        ours = Counter(node for node, _ in held)
        ours.update(node for node, about in alive.items() if theirs & {*about["Resources"]})
        bundles = self._bundles(together)
        while nodes := (
            self._slices(alive, free)
            if self._spans_slice
            else plan(bundles[0], len(bundles), free, ours)
        ):
            if not (lost := unreachable(nodes)):
                return nodes
            free = {node: left for node, left in free.items() if node not in lost}
        return None

    def _slices(self, alive: Mapping[str, Node], free: Mapping[str, Resources]) -> list[str] | None:
        usable = {
            node
            for node, left in free.items()
            if plan(self._per_shard, 1, {node: left}, {})
            and alive[node]["Resources"]["TPU"] == self._per_shard["TPU"]
        }
        labels = {node: about["Labels"] for node, about in alive.items()}
        config = self._config
        return whole_slices(labels, usable, config.shards, config.pipeline_parallel_size)

    def _request(
        self, together: int, nodes: list[str] | None, check: Callable[[], None], seconds: float
    ) -> Group | None:
        selectors = [{"ray.io/node-id": node} for node in nodes] if nodes else None
        group = placement_group(self._bundles(together), "SPREAD", bundle_label_selector=selectors)
        with ExitStack() as undo:
            undo.callback(while_connected, remove_placement_group, group)
            deadline = time.monotonic() + seconds
            while (table := ray.util.placement_group_table(group))["state"] != "CREATED":
                check()
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.01 if nodes else _POLL_SECONDS)
            undo.pop_all()
        placed = sorted(table["bundles_to_node_id"].items())
        shards = [(node, self._per_shard) for _, node in placed for _ in range(together)]
        self._bookings.held[group] = shards
        return group

    def _shortage(self) -> str:
        free = available_resources_per_node().values()
        shown = {n: size for n, size in self._per_stage.items() if size >= 0.1} or self._per_stage
        stages = self._config.pipeline_parallel_size
        wanted = " and ".join(f"{size:g} {name}s" for name, size in shown.items())
        most, total = (
            " and ".join(
                f"{over([0, *(x.get(name, 0) for x in free)]):g} {name}s" for name in shown
            )
            for over in (max, sum)
        )
        if self._spans_slice:
            hosts = (
                f"exactly {self._config.shards} hosts with {self._per_shard['TPU']:g} chips each"
            )
            return f"no TPU slice of {hosts} was free within placement_timeout; {total} are free"
        return (
            f"no node had room within placement_timeout ({self._config.placement_timeout:g} s): "
            f"wanted {wanted} for {f'each of {stages} stages' if stages > 1 else 'a replica'}, "
            f"available {most} on one node, and {total} in all; cpus_per_shard sets the CPUs"
        )


def _own_cores() -> float:
    """Ray knows of a container's quota, and not of `taskset`."""
    return min(float(ray.cluster_resources().get("CPU", 1)), usable_cores())


def _share(cpus: list[float], stages: int) -> float:
    """Half of the least free among the nodes that the stages will take."""
    return min(sorted(cpus, reverse=True)[:stages], default=0) / 2
