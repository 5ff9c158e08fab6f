"""Put replicas into a placement group that someone else owns, such as a trainer."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from samplepool._integers import ceil_div
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import NoRoomError, PoolError
from samplepool.cluster.replicas.placement import Room
from samplepool.sampling.errors import InvalidParameterError

_POLL_SECONDS = 0.05
_ROUNDING = 1e-9  # So that ten shares of 0.1 fit in 1.


class BorrowedPlacer:
    """See `placement.RoomFinder`. It never removes the group.

    A shard takes its GPU and its `resources_per_shard` from a bundle, and leaves the CPUs to the
    owner's own actors. Shards are dealt out over the bundles in order.
    """

    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._group = _find_group(config.placement_group)
        self._wanted = config.resources_per_shard or {}
        specs = self._group.bundle_specs
        indices = config.placement_group_bundles or range(len(specs))
        if max(indices) >= len(specs):
            problem = f"has {max(indices)}, and the group has only {len(specs)} bundles"
            raise InvalidParameterError("placement_group_bundles", problem)
        self._bundles = {index: specs[index] for index in indices}
        self._lock = threading.Lock()
        self._shards_in = Counter[int]()  # By bundle.

        stages = config.data_parallel_size * config.pipeline_parallel_size
        self.stages_per_node = stages  # The bundles may all be on one.
        shards_per_bundle = ceil_div(stages * config.shards, len(self._bundles))
        cpus = min(bundle.get("CPU", 0) for bundle in self._bundles.values())
        on_cpus = max(int(cpus / shards_per_bundle), 1) if config.device == "cpu" else 1
        self.threads = config.cpus_per_shard or on_cpus

    def reserve(self, check: Callable[[], None], cleanup: ExitStack) -> Room:
        node_of = self._wait_until_placed(check)["bundles_to_node_id"]
        with self._lock:
            bundles: list[int] = []
            for _ in range(self._config.pipeline_parallel_size):
                bundles += self._choose_stage(self._shards_in + Counter(bundles))
            self._shards_in.update(bundles)
        cleanup.callback(self._give_back, bundles)
        return Room(self._group, bundles, [node_of[bundle] for bundle in bundles])

    def _wait_until_placed(self, check: Callable[[], None]) -> Mapping[str, Any]:
        deadline = time.monotonic() + self._config.placement_timeout
        while (table := ray.util.placement_group_table(self._group))["state"] != "CREATED":
            check()
            if table["state"] == "REMOVED":
                raise PoolError("placement_group has been removed")
            if time.monotonic() > deadline:
                raise NoRoomError("placement_group was not placed within placement_timeout")
            time.sleep(_POLL_SECONDS)
        return dict(table)

    def _choose_stage(self, taken: Counter[int]) -> list[int]:
        """A bundle for each shard of a stage."""
        # Ray packs fractions onto one GPU, and NCCL wants a GPU for each shard.
        must_differ = 0 < self._wanted.get("GPU", 0) <= 0.5
        stage: list[int] = []
        while len(stage) < self._config.shards:
            fitting = [
                index
                for index in self._bundles
                if self._holds(index, taken[index] + 1) and not (must_differ and index in stage)
            ]
            if not fitting:
                problem = (
                    f"placement_group has no bundle left for a shard that wants {self._wanted}"
                )
                if must_differ and stage:
                    problem += "; shards that take half a GPU or less each need their own bundle"
                raise NoRoomError(problem)
            stage.append(min(fitting, key=taken.__getitem__))
            taken[stage[-1]] += 1
        return stage

    def _holds(self, index: int, shards: int) -> bool:
        bundle = self._bundles[index]
        return all(
            shards * x <= bundle.get(name, 0) + _ROUNDING for name, x in self._wanted.items()
        )

    def _give_back(self, bundles: list[int]) -> None:
        with self._lock:
            self._shards_in.subtract(bundles)


def _find_group(given: object) -> PlacementGroup:
    if isinstance(given, PlacementGroup):
        return given
    if not isinstance(given, str):
        raise InvalidParameterError("placement_group", "should be Ray's, or the name of one")
    try:
        group: PlacementGroup = ray.util.get_placement_group(given)
    except ValueError:
        problem = f"none has the name {given!r} in this Ray namespace"
        raise InvalidParameterError("placement_group", problem) from None
    return group
