"""Several Ray nodes on this machine, which talk to nothing outside it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from samplepool.cluster.errors import PoolError
from samplepool.cluster.runtime import ray_internals
from samplepool.cluster.runtime.local_head import loopback_environment, refusing_port
from samplepool.cluster.runtime.session import join_local
from samplepool.sampling.errors import InvalidParameterError

_NODE: dict[str, Any] = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
# A node with a TPU resource asks a cloud's metadata server for these, unless they are set.
_TPU_VARIABLES = {
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_TOPOLOGY": "2x2x1",
}


class LocalCluster:
    """A head without CPUs, and `nodes` workers. This process is connected to it until `close`.

    Raises PoolError if this process is connected to another Ray.
    """

    def __init__(self, nodes: int = 2, cpus_per_node: int = 2) -> None:
        if ray.is_initialized():
            raise PoolError("this process is connected to another Ray; close its pools first")
        self._cpus = cpus_per_node
        self._nodes: dict[str, Any] = {}
        with ExitStack() as cleanup:
            self._environment = loopback_environment(cleanup.enter_context(refusing_port()))
            self._cluster = Cluster()
            cleanup.callback(self._shut_down)
            with self._on_loopback({}):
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
        """Start a worker, and return its id. It may claim `resources` that do not exist."""
        claimed = dict(resources or {})
        sizes: dict[str, Any] = {
            "num_cpus": self._cpus if cpus is None else cpus,
            "num_gpus": claimed.pop("GPU", 0),
        }
        with self._on_loopback(_TPU_VARIABLES if "TPU" in claimed else {}):
            node = self._cluster.add_node(resources=claimed, labels=labels, **sizes, **_NODE)
        self._nodes[node.node_id] = node
        return str(node.node_id)

    def kill_node(self, node_id: str) -> None:
        """End a worker without warning, as when a machine loses power."""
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
        with self._on_loopback({}):
            self._cluster.shutdown()

    @contextmanager
    def _on_loopback(self, variables: Mapping[str, str]) -> Iterator[None]:
        """Ray's processes inherit the environment, so ours is changed while they start."""
        with (
            mock.patch.dict(os.environ, {**self._environment, **variables}),
            ray_internals.staying_on_loopback(),
            ray_internals.keeping_default_cluster(),
            ray_internals.without_dashboard_modules(),
        ):
            yield
