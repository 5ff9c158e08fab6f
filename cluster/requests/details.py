"""Turn what shards report along with tokens into the shapes that results have."""

from typing import Any

from samplepool.cluster.limits import IDS_PER_VALUE
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import Logprob, SamplingMask, TokenLogprobs
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import Logprobs
from samplepool.workers.messages import TokenDetails


def token_logprobs(token_id: int, found: Logprobs, tokenizer: Tokenizer | None) -> TokenLogprobs:
    """One position of a result: the token itself, and then its alternatives."""
    alternatives = zip(found.top_token_ids, found.top_logprobs, found.top_ranks, strict=True)
    return {
        token: Logprob(logprob, rank, tokenizer.pieces[token].text if tokenizer else None)
        for token, logprob, rank in [(token_id, found.logprob, found.rank), *alternatives]
    }


def count_values(details: TokenDetails) -> int:
    """How much one token adds to a result, as limits.py counts it."""
    values = len(details.observations or ())
    if details.logprobs:
        values += len(details.logprobs.top_token_ids) + 1
    if details.sampling_mask:
        values += len(details.sampling_mask.token_ids) // IDS_PER_VALUE + 1
    return values


class DetailBuffer:
    """One choice's logprobs, sampling masks and observations, until they are reported."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._params = params
        self._tokenizer = tokenizer
        self._cumulative_logprob = 0.0
        self._clear()

    def add(self, token_id: int, details: TokenDetails) -> None:
        if details.logprobs:
            self._logprobs.append(token_logprobs(token_id, details.logprobs, self._tokenizer))
            self._cumulative_logprob += details.logprobs.logprob
        if details.sampling_mask:
            self._masks.token_ids.append(details.sampling_mask.token_ids)
            self._masks.truncated.append(details.sampling_mask.truncated)
        for name, value in (details.observations or {}).items():
            self._observations[name].append(value)

    def take(self) -> dict[str, Any]:
        """The fields of a `CompletionOutput` that the request has asked for."""
        fields: dict[str, Any] = {}
        if self._params.logprobs is not None:
            fields["logprobs"] = self._logprobs
            fields["cumulative_logprob"] = self._cumulative_logprob
        if self._params.return_sampling_mask:
            fields["sampling_mask"] = self._masks
        if self._observations:
            fields["observations"] = self._observations
        if fields:
            self._clear()
        return fields

    def _clear(self) -> None:
        self._logprobs: list[TokenLogprobs] = []
        self._masks = SamplingMask(token_ids=[], truncated=[])
        observers = self._params.observers
        self._observations: dict[str, list[Any]] = {call.name: [] for call in observers}
