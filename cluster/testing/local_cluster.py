"""Several Ray nodes on this machine, which talk to nothing outside it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest import mock

import ray
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime.local_head import confinement, dead_end
from samplepool.cluster.runtime.session import join_local
from samplepool.sampling.errors import InvalidParameterError

_NODE: dict[str, Any] = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
# A node with a TPU resource asks a cloud's metadata server for these, unless they are set.
_TPU = {"TPU_NAME": "local", "TPU_WORKER_ID": "0", "TPU_ACCELERATOR_TYPE": "v4-8"}
_TPU |= {"TPU_TOPOLOGY": "2x2x1"}


class LocalCluster:
    """A head without CPUs, and `nodes` workers. This process is connected until `close`."""

    def __init__(self, nodes: int = 2, cpus_per_node: int = 2) -> None:
        if ray.is_initialized():
            raise PoolError("this process is connected to another Ray; close its pools first")
        self._cpus = cpus_per_node
        self._nodes: dict[str, Any] = {}
        with ExitStack() as cleanup:
            self._environment = confinement(cleanup.enter_context(dead_end()))
            self._cluster = Cluster()
            cleanup.callback(self._shut_down)
            with self._confined({}):
                self._cluster.add_node(num_cpus=0, num_gpus=0, include_dashboard=False, **_NODE)
            self.address: str = self._cluster.address
            cleanup.callback(ray.shutdown)
            join_local(self.address)
            for _ in range(nodes):
                self.add_node()
            self._cleanup = cleanup.pop_all()

    @property
    def node_ids(self) -> list[str]:
        """The workers that have not been killed, oldest first."""
        return list(self._nodes)

    def add_node(
        self,
        cpus: int | None = None,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """`resources` need not exist. Returns the node's id."""
        claimed = dict(resources or {})
        sizes: dict[str, Any] = {
            "num_cpus": self._cpus if cpus is None else cpus,
            "num_gpus": claimed.pop("GPU", 0),
        }
        with self._confined(_TPU if "TPU" in claimed else {}):
            node = self._cluster.add_node(resources=claimed, labels=labels, **sizes, **_NODE)
        self._nodes[node.node_id] = node
        return str(node.node_id)

    def kill_node(self, node_id: str) -> None:
        """Without warning, as when a machine loses power."""
        if node_id not in self._nodes:
            raise InvalidParameterError("node_id", "is none of this cluster's running workers")
        self._cluster.remove_node(self._nodes.pop(node_id), allow_graceful=False)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shut_down(self) -> None:
        with self._confined({}):
            self._cluster.shutdown()

    @contextmanager
    def _confined(self, more: Mapping[str, str]) -> Iterator[None]:
        """Ray's processes inherit the environment, so ours is changed while they start."""
        with (
            mock.patch.dict(os.environ, {**self._environment, **more}),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Ray would make this the cluster that every ray.init() on the machine joins.
            mock.patch("ray._private.utils.write_ray_address"),
            mock.patch("ray._common.utils.reset_ray_address"),
        ):
            yield
