"""What every sampler offers, and the checks on what it is handed."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Logits, Logprobs, SampleResult, Tensor
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.vocabulary import checked_ids


class Sampler(ABC):
    def sample(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> SampleResult:
        """Draw a token for each row of `logits`. Changes neither argument."""
        result = self._sample(*self._checked(logits, batch))
        if _is_torch(logits):
            return replace(result, token_ids=_like(logits, result.token_ids))
        return result

    def probabilities(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> Tensor:
        """The distribution that `sample` draws from. A row that would fail is all zeros."""
        return _like(logits, self._probabilities(*self._checked(logits, batch)))

    def score(
        self, logits: Tensor, token_ids: Sequence[int], top: int | Sequence[int] = 0
    ) -> list[Logprobs | None]:
        """The raw logprob of a given token in each row, with `top` alternatives.

        A row with NaN or +inf, or with nothing but -inf, gives None.
        """
        array = self._as_array(logits)
        if array.ndim != 2:
            raise InvalidParameterError("logits", f"should have two axes, got {tuple(array.shape)}")
        ids = checked_ids("token_ids", token_ids, self._id_limit(array))
        counts = checked_ids("top", [top] * len(ids) if isinstance(top, int) else top, 2**16)
        if not len(array) == len(ids) == len(counts):
            raise InvalidParameterError("token_ids", f"should have one id for {len(array)} rows")
        return self._score(array, np.array(ids, np.int32), np.array(counts, np.int32))

    @abstractmethod
    def _sample(self, logits: Logits, step: Snapshot) -> SampleResult: ...

    @abstractmethod
    def _probabilities(self, logits: Logits, step: Snapshot) -> Logits: ...

    @abstractmethod
    def _score(
        self, logits: Logits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]: ...

    def _as_array(self, logits: Tensor) -> Tensor:
        """The logits in the form that the three methods above take."""
        plain = logits.detach().float().cpu().numpy() if _is_torch(logits) else logits
        return np.asarray(plain, np.float32)

    def _width(self, step: Snapshot) -> int:
        return step.batch.vocab_size

    def _id_limit(self, logits: Logits) -> int:
        return int(logits.shape[1])

    def _checked(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> tuple[Logits, Snapshot]:
        step = batch if isinstance(batch, Snapshot) else batch.snapshot()
        array, wanted = self._as_array(logits), (len(step), self._width(step))
        if (shape := tuple(array.shape)) != wanted:
            raise InvalidParameterError("logits", f"should have shape {wanted}, got {shape}")
        return array, step


def _is_torch(value: Tensor) -> bool:
    # Whoever holds a torch tensor has imported torch. Nobody else should need it installed.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _like(logits: Tensor, result: NDArray[Any]) -> Tensor:
    return sys.modules["torch"].from_numpy(result) if _is_torch(logits) else result
