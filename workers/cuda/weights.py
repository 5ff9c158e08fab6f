"""A shard's weights on its GPU."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from samplepool._integers import round_up
from samplepool.workers.cuda.kernels.linear import GATE_RUN
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.source import WeightReader
from samplepool.workers.weights.store import WeightStore

# A tensor's parts, and whether they are gated.
CudaUnit = tuple[tuple[Weight, ...], bool]


class CudaWeightStore(WeightStore[CudaUnit, torch.Tensor]):
    """`declare` allocates a tensor, and new values are copied into that same one.

    CUDA graphs keep the addresses of what they read, and so stay valid when the weights change.
    Only `release` moves them.
    """

    def __init__(self, model: Architecture, stages: int, target: Target) -> None:
        super().__init__(model, stages)
        self._target = target
        self._tensors: dict[CudaUnit, torch.Tensor] = {}  # So a tied embedding is held once.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def declare(self, parts: Sequence[Weight], gated: bool = False) -> torch.Tensor:
        """The tensor that will hold the parts' rows: one part after another, unless `gated`.

        The rows of a gate and of its up projection alternate in runs. Vectors are float32.
        """
        unit = tuple(parts), gated
        if unit not in self._tensors:
            self._declare(unit, parts)
            first = parts[0]
            if gated:
                rows = 2 * round_up(len(first.rows), GATE_RUN.value)
            else:
                rows = sum(len(part.rows) for part in parts)
            dtype = torch.float32 if len(first.shape) == 1 else self._target.dtype
            self._tensors[unit] = self._target.zeros(rows, *first.shape[1:], dtype=dtype)
        return self._tensors[unit]

    def read(self, parts: Sequence[Weight], gated: bool, source: WeightReader) -> torch.Tensor:
        """What a declared tensor would hold with these values, in the host's memory."""
        on_device = self._tensors[tuple(parts), gated]
        values = torch.zeros(on_device.shape, dtype=on_device.dtype)
        copy_rows([_read(source, part) for part in parts], gated, values)
        return values

    def _prepare(self, unit: CudaUnit, source: WeightReader) -> torch.Tensor:
        return self.read(*unit, source)

    def _install(self, unit: CudaUnit, prepared: torch.Tensor) -> None:
        tensor = self._tensors[unit]
        if tensor.untyped_storage().nbytes() < tensor.nbytes:
            tensor.untyped_storage().resize_(tensor.nbytes)
        tensor.copy_(prepared)

    def _free(self, unit: CudaUnit) -> None:
        # The recorded calls hold the tensor itself, so only its memory can go.
        self._tensors[unit].untyped_storage().resize_(0)

    def _copy_to_host(self, unit: CudaUnit) -> torch.Tensor:
        return self._tensors[unit].to("cpu", copy=True)


def copy_rows(parts: Sequence[torch.Tensor], gated: bool, tensor: torch.Tensor) -> None:
    """If `gated`: rows 0 to 7 of the gate, rows 0 to 7 of up, rows 8 to 15 of the gate..."""
    if not gated:
        for part, rows in zip(parts, tensor.split_with_sizes([*map(len, parts)]), strict=True):
            rows.copy_(part)
        return
    run = GATE_RUN.value
    row = torch.arange(len(parts[0]))
    for index, part in enumerate(parts):
        tensor[row + (row // run + index) * run] = part.to(tensor)


def _read(source: WeightReader, weight: Weight) -> torch.Tensor:
    values = np.require(source.read(weight), requirements="W")  # torch warns of read-only arrays.
    if values.dtype == ml_dtypes.bfloat16:  # torch does not know NumPy's bfloat16.
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
