"""A shard's weights on its GPU."""

from collections.abc import Sequence
from typing import NamedTuple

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


class CudaUnit(NamedTuple):
    """The weights whose rows one tensor holds: one part after another, unless `gated`.

    The rows of a gate and of its up projection alternate in runs.
    """

    parts: tuple[Weight, ...]
    gated: bool = False
    experts: int = 0  # If not 0, the tensor has a first axis of them. `parts` has theirs in turn.

    @property
    def groups(self) -> list[tuple[Weight, ...]]:
        """Each expert's parts, or else all of them as one group."""
        size = len(self.parts) // (self.experts or 1)
        return [self.parts[start : start + size] for start in range(0, len(self.parts), size)]

    @property
    def shape(self) -> tuple[int, ...]:
        parts = self.groups[0]
        rows, *inputs = parts[0].read_shape
        if self.gated:
            rows = 2 * round_up(rows, GATE_RUN.value)
        else:
            rows = sum(len(part.rows) for part in parts)
        return (self.experts, rows, *inputs) if self.experts else (rows, *inputs)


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

    def declare(self, unit: CudaUnit) -> torch.Tensor:
        """The tensor that will hold it. Vectors are float32."""
        if unit not in self._tensors:
            self._declare(unit, unit.parts)
            dtype = torch.float32 if len(unit.parts[0].shape) == 1 else self._target.dtype
            self._tensors[unit] = self._target.zeros(*unit.shape, dtype=dtype)
        return self._tensors[unit]

    def read(self, unit: CudaUnit, source: WeightReader) -> torch.Tensor:
        """What a declared tensor would hold with these values, in the host's memory."""
        values = torch.zeros(unit.shape, dtype=self._tensors[unit].dtype)
        for parts, own in zip(unit.groups, values if unit.experts else [values], strict=True):
            copy_rows([_read(source, part) for part in parts], unit.gated, own)
        return values

    def _prepare(self, unit: CudaUnit, source: WeightReader) -> torch.Tensor:
        return self.read(unit, source)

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
