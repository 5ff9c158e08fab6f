"""Ask Ray every second which nodes are about to go, and have the replicas leave those."""

import logging
import threading

import ray

from samplepool.cluster.replicas.manager import ReplicaManager
from samplepool.cluster.replicas.nodes import DrainingNode, name_nodes
from samplepool.cluster.runtime.ray_internals import draining_nodes

logger = logging.getLogger("samplepool")

_CHECK_SECONDS = 1
_CLOSING_SECONDS = 5  # A call to a head that is gone takes far longer.


class DrainWatch:
    def __init__(self, manager: ReplicaManager) -> None:
        self._manager = manager
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="samplepool-drains", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        while not self._closing.wait(_CHECK_SECONDS) and ray.is_initialized():
            try:
                draining = {
                    node_id: DrainingNode(name_nodes([node_id])[0], has_deadline=deadline > 0)
                    for node_id, deadline in draining_nodes().items()
                }
            except Exception as error:  # The head may be busy or restarting, and raise anything.
                logger.debug("Cannot ask Ray for draining nodes: %r", error)
                continue
            self._manager.leave_nodes(draining)
