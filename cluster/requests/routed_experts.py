"""Collect the experts that a choice's tokens went to, in the shape and type that vLLM gives."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.messages import RoutedExperts
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops_log import OpsLog


class RoutingShape(NamedTuple):
    """Shards report only the `routed_layers`, and a result has all `layers`."""

    layers: int
    routed_layers: tuple[int, ...]
    top_k: int
    dtype: str

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.top_k * np.dtype(self.dtype).itemsize


def routing_shape(model: Architecture) -> RoutingShape | None:
    """None for a model without experts."""
    routers = {}
    for layer in range(model.shape.layers):
        log = OpsLog()
        model.apply_layers(log, (), range(layer, layer + 1))
        if log.routers:
            [routers[layer]] = log.routers
    if not routers:
        return None
    router = routers[min(routers)]
    experts = router.logits.weight.shape[0]
    return RoutingShape(
        layers=model.shape.layers,
        routed_layers=tuple(routers),
        top_k=router.top_k,
        dtype="uint8" if experts <= 256 else "uint16",
    )


class ExpertBuffer:
    """One choice's experts, from the token at the position `start` on.

    A token may run several times: after preemption, on another replica, or under new weights. The
    first run counts, since the next token was drawn from that.
    """

    def __init__(self, shape: RoutingShape, start: int) -> None:
        self.end = start  # The position of the first token that it lacks.
        self._shape = shape
        self._bytes = bytearray()

    def add(self, reported: RoutedExperts, settled: int) -> int:
        """Take what comes next, up to the position `settled`. Returns how many bytes that adds."""
        if not reported.position <= self.end < settled:
            return 0
        shape = self._shape
        new = reported.ids[self.end - reported.position : settled - reported.position]
        ids = np.zeros((len(new), shape.layers, shape.top_k), shape.dtype)
        ids[:, shape.routed_layers] = new
        self._bytes += ids.tobytes()
        self.end += len(new)
        return ids.nbytes

    def take(self) -> NDArray[np.integer]:
        """As [token, layer, k]. Nothing can be added afterwards."""
        shape = self._shape
        return np.frombuffer(self._bytes, shape.dtype).reshape(-1, shape.layers, shape.top_k)
