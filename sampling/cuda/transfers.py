"""Copies between host and device. Only `wait` and what calls it hold up the host."""

from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.primitives import Array, Collective


def current_device() -> torch.device:
    """Where kernels run: the current GPU, or the host under Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        problem = "torch sees no CUDA GPU; set TRITON_INTERPRET=1 to run the kernels slowly without"
        raise InvalidParameterError("device", problem)
    return torch.device("cuda", torch.cuda.current_device())


def upload(array: NDArray[Any], into: torch.Tensor) -> torch.Tensor:
    """Start to copy `array` into a tensor, without waiting for the device."""
    # Dropping `staged` is safe: torch reuses pinned memory only after the copy from it has run.
    staged = torch.empty(array.shape, dtype=into.dtype, pin_memory=into.is_cuda)
    staged.numpy()[...] = array
    return into.copy_(staged, non_blocking=True)


def uploaded(array: NDArray[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return upload(array, torch.empty(array.shape, dtype=dtype, device=device))


def download(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """Copy tensors to the host, with one wait for all of them."""
    copies = []
    for tensor in tensors:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        copies.append(pinned.copy_(tensor, non_blocking=True))
    wait(tensors[0].device)
    return [copy.numpy() for copy in copies]


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class NumpyCollective:
    """Lets a collective of tensors exchange NumPy arrays, for the rows that go to plugins."""

    def __init__(self, shards: Collective, device: torch.device) -> None:
        self.rank = shards.rank
        self.size = shards.size
        self._shards = shards
        self._device = device

    def all_gather(self, array: Array) -> Array:
        return download(self._shards.all_gather(self._tensor(array)))[0]

    def broadcast(self, array: Array) -> Array:
        return array if self.size == 1 else download(self._shards.broadcast(self._tensor(array)))[0]

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)
