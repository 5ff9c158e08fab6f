"""Which broadcasts a trainer makes for a list of tensors, by vLLM's rules."""

import math
from typing import Any, NamedTuple

import numpy as np

from samplepool.cluster.server.admin.arguments import InitInfo, UpdateInfo
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.host_memory import free_memory
from samplepool.workers.weights.source import numpy_dtype

MAX_BROADCAST_BYTES = 16 << 30  # One layer's fused experts can come close.


class Announced(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Broadcast(NamedTuple):
    """Either one tensor as it is, or the bytes of several, packed end to end."""

    tensors: list[Announced]
    dtype_name: str
    nbytes: int


def plan_broadcasts(update: UpdateInfo, init: InitInfo) -> list[Broadcast]:
    """Raises InvalidParameterError if one would be too large."""
    is_packed = init.packed if update.packed is None else update.packed
    # A buffer ends with the tensor that takes it over its size.
    full_above = init.packed_buffer_size_bytes if is_packed else 0
    limit = min(MAX_BROADCAST_BYTES, free_memory() // 2)  # The receiver and the server each copy.
    broadcasts = []
    tensors: list[Announced] = []
    nbytes = 0
    announced = zip(update.names, update.dtype_names, update.shapes, strict=True)
    for count, (name, dtype_name, shape) in enumerate(announced, 1):
        dtype = numpy_dtype("BF16") if dtype_name == "bfloat16" else np.dtype(dtype_name)
        tensors.append(Announced(name, dtype, shape))
        nbytes += tensors[-1].nbytes
        if nbytes > limit:
            problem = f"{name!r} makes a broadcast of {nbytes} bytes"
            raise InvalidParameterError("shapes", f"{problem}; the limit is {limit}")
        if nbytes > full_above or count == len(update.names):
            broadcasts.append(Broadcast(tensors, "uint8" if is_packed else dtype_name, nbytes))
            tensors = []
            nbytes = 0
    return broadcasts
