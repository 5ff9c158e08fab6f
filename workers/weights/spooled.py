"""Tensors that the pool's process keeps, and that shards on any node read from it over TCP.

cluster/weights/spool.py is the other end. A reader sends the secret, and then any number of
READ_REQUESTs. The answer to each is the bytes that it asks for.
"""

import math
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.source import TensorHeader, numpy_dtype, slice_rows

READ_REQUEST = struct.Struct("<32sQQ")  # A tensor's digest, the first byte, and how many.
_SILENT_SECONDS = 60


class SpoolAddress(NamedTuple):
    host: str
    port: int
    secret: bytes


class SpooledTensor(NamedTuple):
    digest: bytes  # The SHA-256 of its bytes.
    header: TensorHeader


@dataclass(frozen=True, kw_only=True)
class SpooledWeights:
    """All the tensors of a model or an adapter. Two with the same digest are equal."""

    digest: str
    spool: SpoolAddress = field(compare=False, repr=False)
    tensors: Mapping[str, SpooledTensor] = field(compare=False, repr=False)
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # The tensors that still have their values from the pool's folder.
    original: frozenset[str] = field(default=frozenset(), compare=False, repr=False)


def changed_tensors(old: SpooledWeights | None, new: SpooledWeights) -> frozenset[str]:
    """The names of those that differ. `old` is None for the pool's folder."""
    if old is None:
        return frozenset(new.tensors) - new.original
    return frozenset(name for name, tensor in new.tensors.items() if tensor != old.tensors[name])


class _RemoteTensor:
    """Takes a tuple of slices, and fetches little more than they cover, in one piece."""

    def __init__(
        self, shape: tuple[int, ...], receive: Callable[[int, tuple[int, ...]], NDArray[Any]]
    ) -> None:
        self._shape = shape
        self._receive = receive

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        shape = list(self._shape)
        first = 0
        for axis, part in enumerate(index):
            first += part.start * math.prod(shape[axis + 1 :])
            shape[axis] = part.stop - part.start
            if shape[axis] != 1:  # What is wanted of later axes does not lie together.
                break
        fetched = (slice(None),) * (axis + 1)
        return self._receive(first, tuple(shape))[fetched + index[axis + 1 :]]


class SpooledSource:
    """A `WeightSource` that any thread may read. It raises OSError if the spool is out of reach."""

    def __init__(self, weights: SpooledWeights) -> None:
        self._weights = weights
        self._connections: dict[int, socket.socket] = {}  # By thread.
        weakref.finalize(self, _close_all, self._connections)
        self.names = frozenset(weights.tensors)
        self.nbytes = sum(tensor.header.nbytes for tensor in weights.tensors.values())

    def header(self, name: str) -> TensorHeader:
        return self._weights.tensors[name].header

    def read(self, weight: Weight) -> NDArray[Any]:
        return slice_rows(self.tensor(weight.name), weight)

    def read_whole(self, name: str) -> NDArray[Any]:
        return self._receive(name, 0, self.header(name).shape)

    def tensor(self, name: str) -> "_RemoteTensor":
        return _RemoteTensor(self.header(name).shape, partial(self._receive, name))

    def _receive(self, name: str, first: int, shape: tuple[int, ...]) -> NDArray[Any]:
        """The values from the one at index `first` on, as many as fill `shape`."""
        digest, header = self._weights.tensors[name]
        values = np.empty(shape, numpy_dtype(header.dtype))
        connection = self._connection()
        connection.sendall(READ_REQUEST.pack(digest, first * values.itemsize, values.nbytes))
        missing = values.reshape(-1).view(np.uint8).data
        while missing:
            received = connection.recv_into(missing)
            if not received:
                raise ConnectionError(f"the process that holds {name} did not send all of it")
            missing = missing[received:]
        return values

    def _connection(self) -> socket.socket:
        thread = threading.get_ident()
        if thread not in self._connections:
            host, port, secret = self._weights.spool
            connection = socket.create_connection((host, port), _SILENT_SECONDS)
            self._connections[thread] = connection
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(secret)
        return self._connections[thread]


def _close_all(connections: Mapping[int, socket.socket]) -> None:
    for connection in connections.values():
        connection.close()
