"""A shard's weights on its GPU."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from samplepool._integers import round_up
from samplepool.workers.cuda.kernels.linear import GATE_RUN
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.source import WeightSource
from samplepool.workers.weights.store import WeightStore


class CudaWeightStore(WeightStore):
    """`declare` allocates a tensor, and every `fill` copies into that same one.

    CUDA graphs keep the addresses of what they read, and so stay valid when the weights change.
    """

    def __init__(self, model: Architecture, stages: int, target: Target) -> None:
        super().__init__(model, stages)
        self._target = target
        # By its parts and whether they are gated. So a tied embedding is held once.
        self._tensors: dict[tuple[tuple[Weight, ...], bool], torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def declare(self, parts: Sequence[Weight], gated: bool = False) -> torch.Tensor:
        """The tensor that will hold the parts' rows: one part after another, unless `gated`.

        The rows of a gate and of its up projection alternate in runs. Vectors are float32.
        """
        key = tuple(parts), gated
        if key not in self._tensors:
            self._declare(parts)
            first = parts[0]
            if gated:
                rows = 2 * round_up(len(first.rows), GATE_RUN.value)
            else:
                rows = sum(len(part.rows) for part in parts)
            dtype = torch.float32 if len(first.shape) == 1 else self._target.dtype
            self._tensors[key] = self._target.zeros(rows, *first.shape[1:], dtype=dtype)
        return self._tensors[key]

    def _place(self, source: WeightSource) -> None:
        for (parts, gated), tensor in self._tensors.items():
            if gated:
                _copy_alternating(source, parts, tensor)
            else:
                _copy_stacked(source, parts, tensor)


def _copy_stacked(source: WeightSource, parts: Sequence[Weight], tensor: torch.Tensor) -> None:
    heights = [len(part.rows) for part in parts]
    for part, rows in zip(parts, tensor.split_with_sizes(heights), strict=True):
        rows.copy_(_read(source, part))


def _copy_alternating(source: WeightSource, parts: Sequence[Weight], tensor: torch.Tensor) -> None:
    """Rows 0 to 7 of the gate, then rows 0 to 7 of up, then rows 8 to 15 of the gate, and so on."""
    run = GATE_RUN.value
    row = torch.arange(len(parts[0].rows), device=tensor.device)
    for index, part in enumerate(parts):
        tensor[row + (row // run + index) * run] = _read(source, part).to(tensor)


def _read(source: WeightSource, weight: Weight) -> torch.Tensor:
    values = np.require(source.read(weight), requirements="W")  # torch warns of read-only arrays.
    if values.dtype == ml_dtypes.bfloat16:  # torch does not know NumPy's bfloat16.
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
