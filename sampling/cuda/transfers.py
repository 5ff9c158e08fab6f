"""Copies between host and device. Only `DeviceEvent.wait` and what calls it hold up the host."""

import time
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


class DeviceEvent:
    """Marks the end of the work that has been queued so far. On the host, that is now."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def is_done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """By the device's clock. Both have to be done."""
        if self._event is None:
            return self._host_time - earlier._host_time
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Download:
    """Starts to copy tensors to the host. Work that is queued after it does not hold it up."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = []
        for tensor in tensors:
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies.append(pinned.copy_(tensor, non_blocking=True))
        self.copied = DeviceEvent(tensors[0].device)

    def arrays(self) -> list[NDArray[Any]]:
        self.copied.wait()
        return [copy.numpy() for copy in self._copies]


def download(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """Copy tensors to the host, with one wait for all of them."""
    return Download(*tensors).arrays()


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
