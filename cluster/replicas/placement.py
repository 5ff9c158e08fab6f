"""Reserve room for a replica. A stage's shards share a node, unless no node is that large."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from samplepool._integers import ceil_div
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import NoRoomError
from samplepool.cluster.replicas.nodes import (
    Node,
    Resources,
    alive_nodes,
    bundles_that_fit,
    choose_nodes,
    unreachable,
)
from samplepool.cluster.replicas.tpu_slices import whole_slices
from samplepool.cluster.runtime.ray_internals import draining_nodes, free_resources_by_node
from samplepool.cluster.runtime.session import while_connected
from samplepool.sampling.cpu.team import usable_cores

PlacementGroup = Any  # Ray's.

_NOMINAL_CPU = 0.001  # What a shard reserves on our own Ray, where shards may outnumber cores.
_CHOSEN_NODE_SECONDS = 5  # A chosen node that takes longer was taken by someone else, or is gone.
_CHOSEN_NODE_POLL_SECONDS = 0.01
_ANY_NODE_POLL_SECONDS = 0.25
_SLICE_RETRY_SECONDS = 1


class Room(NamedTuple):
    """Where a replica runs. Both lists are by shard."""

    group: PlacementGroup
    bundles: list[int]
    node_ids: list[str]


class RoomFinder(Protocol):
    threads: int  # Of each shard.
    stages_per_node: int

    def reserve(self, check: Callable[[], None], cleanup: ExitStack) -> Room: ...


class _Reservation(NamedTuple):
    """One shard's."""

    node_id: str
    resources: Resources


class Reservations:
    """What all the groups of one pool want, and what their replicas hold."""

    def __init__(self, configs: Sequence[PoolConfig]) -> None:
        self.configs = configs
        self.lock = threading.Lock()  # One replica is placed at a time, so it sees the others.
        self.held: dict[PlacementGroup, list[_Reservation]] = {}

    def of_all_shards(self) -> list[_Reservation]:
        return [shard for shards in list(self.held.values()) for shard in shards]


class Placer:
    """Places the replicas of one group, and decides how many threads each of their shards gets."""

    def __init__(self, config: PoolConfig, own_ray: bool, reservations: Reservations) -> None:
        self._config = config
        self._reservations = reservations
        free_cpus = [free["CPU"] for free in free_resources_by_node().values() if free.get("CPU")]
        stages = sum(
            group.data_parallel_size * group.pipeline_parallel_size
            for group in reservations.configs
        )
        self.stages_per_node = ceil_div(stages, max(len(free_cpus), 1))
        self.threads = config.cpus_per_shard or 1
        if not config.cpus_per_shard and config.device == "cpu":
            cores = _cores_of_own_ray() if own_ray else _cores_to_borrow(free_cpus, stages)
            self.threads = max(int(cores / self.stages_per_node / config.shards), 1)
        self._per_shard: Resources = {
            "CPU": _NOMINAL_CPU if own_ray else self.threads,
            **(config.resources_per_shard or {}),
        }
        self._spans_slice = config.device == "tpu" and config.shards > 1

    def reserve(self, check: Callable[[], None], cleanup: ExitStack) -> Room:
        """Room in a placement group of its own, until `cleanup`. Raises NoRoomError.

        The group has a bundle for each stage, or for each shard if the stages had to be split.
        `check` is called while this waits, and may raise to end the wait.
        """
        group = self._wait_for_group(check)
        held = self._reservations.held
        cleanup.callback(while_connected, remove_placement_group, group)
        cleanup.callback(held.pop, group)
        shards = held[group]
        bundles = [number * group.bundle_count // len(shards) for number in range(len(shards))]
        return Room(group, bundles, [shard.node_id for shard in shards])

    def _wait_for_group(self, check: Callable[[], None]) -> PlacementGroup:
        deadline = time.monotonic() + self._config.placement_timeout
        while True:
            with self._reservations.lock:
                check()
                draining = draining_nodes()
                nodes = {id_: node for id_, node in alive_nodes().items() if id_ not in draining}
                per_bundle = self._shards_per_bundle(nodes)
                chosen = self._choose_nodes(per_bundle, nodes)
                if chosen and (group := self._request(per_bundle, chosen, check)):
                    return group
            # A request that names no node is also what tells an autoscaler to add one.
            group = self._request(per_bundle, None, check, max(deadline - time.monotonic(), 1))
            if group is None:
                raise NoRoomError(self._describe_shortage())
            if not self._spans_slice:
                return group
            # There are hosts enough by now, but these may be of different slices.
            del self._reservations.held[group]
            remove_placement_group(group)
            time.sleep(_SLICE_RETRY_SECONDS)
            if time.monotonic() > deadline:
                raise NoRoomError(self._describe_shortage())

    def _shards_per_bundle(self, nodes: Mapping[str, Node]) -> int:
        def fits_some_node(shards: int) -> bool:
            bundle = self._bundle(shards)
            return any(bundles_that_fit(bundle, node["Resources"]) for node in nodes.values())

        # With no node for even one shard, ask for whole stages: the nodes to come may be large.
        stage_is_too_large = fits_some_node(1) and not fits_some_node(self._config.shards)
        return 1 if self._spans_slice or stage_is_too_large else self._config.shards

    def _bundle(self, shards: int) -> dict[str, float]:
        return {name: amount * shards for name, amount in self._per_shard.items()}

    def _bundle_count(self, shards_per_bundle: int) -> int:
        return self._config.pipeline_parallel_size * self._config.shards // shards_per_bundle

    def _choose_nodes(self, shards_per_bundle: int, nodes: Mapping[str, Node]) -> list[str] | None:
        """The best node for each bundle, if they all have room now and can be reached."""
        free = self._free_resources(nodes)
        ours = self._pool_shards_by_node(nodes)
        while True:
            if self._spans_slice:
                chosen = self._choose_slices(nodes, free)
            else:
                bundle = self._bundle(shards_per_bundle)
                chosen = choose_nodes(bundle, self._bundle_count(shards_per_bundle), free, ours)
            lost = unreachable(chosen) if chosen else None
            if not lost:
                return chosen
            free = {node_id: left for node_id, left in free.items() if node_id not in lost}

    def _free_resources(self, nodes: Mapping[str, Node]) -> dict[str, Resources]:
        """Ray's figures lag, and may not show yet what this pool has just reserved."""
        held = self._reservations.of_all_shards()

        def unreserved(node_id: str, name: str) -> float:
            total: float = nodes[node_id]["Resources"].get(name, 0)
            here = [shard for shard in held if shard.node_id == node_id]
            return total - sum(shard.resources.get(name, 0) for shard in here)

        return {
            node_id: {
                name: min(free.get(name, 0), unreserved(node_id, name)) for name in self._per_shard
            }
            for node_id, free in free_resources_by_node().items()
            if node_id in nodes
        }

    def _pool_shards_by_node(self, nodes: Mapping[str, Node]) -> Counter[str]:
        """A node that another group depends on counts as taken, whichever of them comes first."""
        counts = Counter(shard.node_id for shard in self._reservations.of_all_shards())
        others_need: set[str] = set()
        for config in self._reservations.configs:
            others_need.update(config.resources_per_shard or ())
        others_need -= self._per_shard.keys()
        for node_id, node in nodes.items():
            if not others_need.isdisjoint(node["Resources"]):
                counts[node_id] += 1
        return counts

    def _choose_slices(
        self, nodes: Mapping[str, Node], free: Mapping[str, Resources]
    ) -> list[str] | None:
        usable = {
            node_id
            for node_id, available in free.items()
            if bundles_that_fit(self._per_shard, available) > 0
            and nodes[node_id]["Resources"]["TPU"] == self._per_shard["TPU"]
        }
        labels = {node_id: node["Labels"] for node_id, node in nodes.items()}
        config = self._config
        return whole_slices(labels, usable, config.shards, config.pipeline_parallel_size)

    def _request(
        self,
        shards_per_bundle: int,
        node_ids: list[str] | None,
        check: Callable[[], None],
        seconds: float = _CHOSEN_NODE_SECONDS,
    ) -> PlacementGroup | None:
        """Ask Ray for the bundles, on these nodes or on any. None if they do not come in time."""
        count = self._bundle_count(shards_per_bundle)
        bundles = [self._bundle(shards_per_bundle) for _ in range(count)]
        selectors = [{"ray.io/node-id": node_id} for node_id in node_ids] if node_ids else None
        group = placement_group(bundles, "SPREAD", bundle_label_selector=selectors)
        with ExitStack() as undo:
            undo.callback(while_connected, remove_placement_group, group)
            deadline = time.monotonic() + seconds
            while (table := ray.util.placement_group_table(group))["state"] != "CREATED":
                check()
                if time.monotonic() > deadline:
                    return None
                time.sleep(_CHOSEN_NODE_POLL_SECONDS if node_ids else _ANY_NODE_POLL_SECONDS)
            undo.pop_all()
        self._reservations.held[group] = [
            _Reservation(node_id, self._per_shard)
            for _, node_id in sorted(table["bundles_to_node_id"].items())
            for _ in range(shards_per_bundle)
        ]
        return group

    def _describe_shortage(self) -> str:
        config = self._config
        per_stage = self._bundle(config.shards)
        # A nominal CPU would only confuse.
        wanted = {name: amount for name, amount in per_stage.items() if amount >= 0.1} or per_stage
        draining = draining_nodes()
        free = [own for node_id, own in free_resources_by_node().items() if node_id not in draining]
        amounts = {name: [node.get(name, 0) for node in free] for name in wanted}
        most = _spell((name, max(amounts[name], default=0)) for name in wanted)
        total = _spell((name, sum(amounts[name])) for name in wanted)
        if self._spans_slice:
            hosts = f"exactly {config.shards} hosts with {self._per_shard['TPU']:g} chips each"
            return f"no TPU slice of {hosts} was free within placement_timeout; {total} are free"
        stages = config.pipeline_parallel_size
        purpose = f"each of {stages} stages" if stages > 1 else "a replica"
        return (
            f"no node had room within placement_timeout ({config.placement_timeout:g} s): "
            f"wanted {_spell(wanted.items())} for {purpose}, "
            f"available {most} on one node, and {total} in all; cpus_per_shard sets the CPUs"
        )


def _spell(amounts: Iterable[tuple[str, float]]) -> str:
    return " and ".join(f"{amount:g} {name}s" for name, amount in amounts)


def _cores_of_own_ray() -> float:
    """All of them, since it has no other tenant. Ray knows of a CPU quota, but not of `taskset`."""
    return min(float(ray.cluster_resources().get("CPU", 1)), usable_cores())


def _cores_to_borrow(free_cpus: list[float], stages: int) -> float:
    """On someone's cluster: half of the least free among the nodes that the stages will take."""
    return min(sorted(free_cpus, reverse=True)[:stages], default=0) / 2
