"""What shared memory and sockets have in common: arrays cross between shards as bytes."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Array


class ByteCollective(ABC):
    """Implements `primitives.Collective` for NumPy arrays, over any way of moving bytes.

    All shards must make the same calls, in the same order and with the same shapes and dtypes,
    since only the values are sent.
    """

    rank: int
    size: int

    def all_gather(self, array: Array) -> Array:
        return self._collect(array, senders=self.size)

    def broadcast(self, array: Array) -> Array:
        return self._collect(array, senders=1)[0]

    @abstractmethod
    def waited(self) -> float:
        """The seconds that this shard has spent waiting for the others so far."""

    @abstractmethod
    def _exchange(self, own: NDArray[np.uint8], collected: NDArray[np.uint8]) -> None:
        """Fill `collected[rank]` with that shard's `own`. Ranks past its end send nothing."""

    def _collect(self, array: Array, senders: int) -> Array:
        own = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        collected = np.empty((senders, len(own)), np.uint8)
        self._exchange(own, collected)
        return collected.view(array.dtype).reshape(senders, *array.shape)
