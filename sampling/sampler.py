"""What every sampler offers, and the checks on what it is handed."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingBatch, Snapshot
from samplepool.sampling.errors import InvalidParameterError

Tensor = Any  # A torch tensor or a NumPy array. Results are of the kind that the logits were.

NO_TOKEN = -1
NOT_FINITE = "the logits hold NaN or +inf"
NOTHING_LEFT = "no token is left to draw: every logit is -inf"


@dataclass(frozen=True)
class SampleResult:
    """One id a row. A row that failed has the id -1, and its reason in `errors`."""

    token_ids: Tensor
    errors: Mapping[int, str]


class Sampler(ABC):
    def sample(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> SampleResult:
        """Draw a token for each row of `logits`. Changes neither argument."""
        token_ids, errors = self._sample(*self._checked(logits, batch))
        return SampleResult(_like(logits, token_ids), errors)

    def probabilities(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> Tensor:
        """The distribution that `sample` draws from. A row that would fail is all zeros."""
        return _like(logits, self._probabilities(*self._checked(logits, batch)))

    @abstractmethod
    def _sample(
        self, logits: NDArray[np.float32], step: Snapshot
    ) -> tuple[NDArray[np.int64], dict[int, str]]: ...

    @abstractmethod
    def _probabilities(
        self, logits: NDArray[np.float32], step: Snapshot
    ) -> NDArray[np.float32]: ...

    def _width(self, step: Snapshot) -> int:
        return step.batch.vocab_size

    def _checked(
        self, logits: Tensor, batch: SamplingBatch | Snapshot
    ) -> tuple[NDArray[np.float32], Snapshot]:
        step = batch if isinstance(batch, Snapshot) else batch.snapshot()
        if _is_torch(logits):
            logits = logits.detach().float().cpu().numpy()
        array = np.asarray(logits, np.float32)
        wanted = (len(step), self._width(step))
        if array.shape != wanted:
            raise InvalidParameterError("logits", f"should have shape {wanted}, got {array.shape}")
        return array, step


def _is_torch(value: Tensor) -> bool:
    # Whoever holds a torch tensor has imported torch. Nobody else should need it installed.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _like(logits: Tensor, result: NDArray[Any]) -> Tensor:
    return sys.modules["torch"].from_numpy(result) if _is_torch(logits) else result
