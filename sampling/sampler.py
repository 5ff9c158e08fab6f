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
    """Turns [rows, vocabulary] logits into tokens. `create_sampler` makes one for a device.

    Logits are a NumPy array or a torch tensor, and arrays in a result are of the same kind. A row's
    result depends only on its own logits, parameters, seed and history.

    A device's sampler implements `_sample`, `_probabilities` and `_score`.

    Raises:
        InvalidParameterError: From any method, for logits of the wrong shape or an id that is out
            of range. A row that cannot be sampled raises nothing: the result says why it failed.
    """

    def sample(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> SampleResult:
        """Draw a token for each row of `logits`.

        It changes neither argument: the caller adds the tokens with `SamplingBatch.append`.
        """
        array, snapshot = self._checked(logits, batch)
        result = self._sample(array, snapshot)
        if _is_torch(logits):
            return replace(result, token_ids=_like(logits, result.token_ids))
        return result

    def probabilities(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> Tensor:
        """The distribution that `sample` draws from. A row that would fail is all zeros."""
        array, snapshot = self._checked(logits, batch)
        return _like(logits, self._probabilities(array, snapshot))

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
        tops = [top] * len(ids) if isinstance(top, int) else top
        counts = checked_ids("top", tops, 2**16)
        if not len(array) == len(ids) == len(counts):
            raise InvalidParameterError("token_ids", f"should have one id for {len(array)} rows")
        return self._score(array, np.array(ids, np.int32), np.array(counts, np.int32))

    @abstractmethod
    def _sample(self, logits: Logits, snapshot: Snapshot) -> SampleResult: ...

    @abstractmethod
    def _probabilities(self, logits: Logits, snapshot: Snapshot) -> Logits: ...

    @abstractmethod
    def _score(
        self, logits: Logits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]: ...

    def _as_array(self, logits: Tensor) -> Tensor:
        """The logits in the form that the three methods above take."""
        plain = logits.detach().float().cpu().numpy() if _is_torch(logits) else logits
        return np.asarray(plain, np.float32)

    def _width(self, snapshot: Snapshot) -> int:
        """How many columns this sampler's logits should have."""
        return snapshot.batch.vocab_size

    def _id_limit(self, logits: Logits) -> int:
        """One past the largest id that `score` accepts."""
        return int(logits.shape[1])

    def _checked(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> tuple[Logits, Snapshot]:
        snapshot = batch if isinstance(batch, Snapshot) else batch.snapshot()
        array = self._as_array(logits)
        wanted = (len(snapshot), self._width(snapshot))
        if (shape := tuple(array.shape)) != wanted:
            raise InvalidParameterError("logits", f"should have shape {wanted}, got {shape}")
        return array, snapshot


def _is_torch(value: Tensor) -> bool:
    # Whoever holds a torch tensor has imported torch. Nobody else should need it installed.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _like(logits: Tensor, result: NDArray[Any]) -> Tensor:
    return sys.modules["torch"].from_numpy(result) if _is_torch(logits) else result
