"""Read a shard's weights onto its GPU."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from samplepool.workers.cuda.kernels.linear import GATE_RUN
from samplepool.workers.cuda.target import Target
from samplepool.workers.models.ops import Weight
from samplepool.workers.weights.checkpoint import Checkpoint


class Weights:
    def __init__(self, target: Target, checkpoint: Checkpoint) -> None:
        self.names_read: set[str] = set()
        self._target, self._checkpoint = target, checkpoint
        self._loaded: dict[tuple[Weight, ...], torch.Tensor] = {}  # So a tied table is held once.

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._loaded.values())

    def load(self, parts: Sequence[Weight], gated: bool = False) -> torch.Tensor:
        """The parts' rows one after another, or in turns if `gated`. Vectors are float32."""
        key = tuple(parts)
        if key not in self._loaded:
            self._loaded[key] = self._alternate(*parts) if gated else self._stack(parts)
        return self._loaded[key]

    def _stack(self, parts: Sequence[Weight]) -> torch.Tensor:
        heights = [len(part.rows) for part in parts]
        whole = self._zeros(parts[0], sum(heights))
        for part, rows in zip(parts, whole.split_with_sizes(heights), strict=True):
            rows.copy_(self._read(part))
        return whole

    def _alternate(self, gate: Weight, up: Weight) -> torch.Tensor:
        height, run = len(gate.rows), GATE_RUN.value
        whole = self._zeros(gate, 2 * (height + -height % run))
        row = torch.arange(height, device=whole.device)
        for turn, part in enumerate((gate, up)):
            whole[row + (row // run + turn) * run] = self._read(part).to(whole)
        return whole

    def _zeros(self, like: Weight, rows: int) -> torch.Tensor:
        dtype = torch.float32 if len(like.shape) == 1 else None
        return self._target.zeros(rows, *like.shape[1:], dtype=dtype)

    def _read(self, weight: Weight) -> torch.Tensor:
        self.names_read.add(weight.name)
        values = np.require(self._checkpoint.read(weight), requirements="W")
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)
