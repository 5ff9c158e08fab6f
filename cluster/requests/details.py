"""Turn what shards report along with tokens into the shapes that results have."""

from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import Logprob, SamplingMask, TokenLogprobs
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import Logprobs
from samplepool.workers.messages import Details

Taken = tuple[
    list[TokenLogprobs] | None, float | None, SamplingMask | None, dict[str, list[Any]] | None
]


def by_token(token_id: int, found: Logprobs, tokenizer: Tokenizer | None) -> TokenLogprobs:
    alternatives = zip(found.top_token_ids, found.top_logprobs, found.top_ranks, strict=True)
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
        for token, logprob, rank in [(token_id, found.logprob, found.rank), *alternatives]
    }


class DetailLog:
    """One choice's details that have not been reported yet."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._params, self._tokenizer = params, tokenizer
        self._cumulative = 0.0
        self._clear()

    def add(self, token_id: int, details: Details) -> None:
        if details.logprobs:
            self._logprobs.append(by_token(token_id, details.logprobs, self._tokenizer))
            self._cumulative += details.logprobs.logprob
        if details.sampling_mask:
            self._masks.token_ids.append(details.sampling_mask.token_ids)
            self._masks.truncated.append(details.sampling_mask.truncated)
        for name, value in (details.observations or {}).items():
            self._observations[name].append(value)

    def take(self) -> Taken:
        """The last four fields of a `CompletionOutput`."""
        asked = self._params.logprobs is not None
        if not (asked or self._params.return_sampling_mask or self._observations):
            return None, None, None, None
        taken = (
            self._logprobs if asked else None,
            self._cumulative if asked else None,
            self._masks if self._params.return_sampling_mask else None,
            self._observations or None,
        )
        self._clear()
        return taken

    def _clear(self) -> None:
        self._logprobs: list[TokenLogprobs] = []
        self._masks = SamplingMask([], [])
        self._observations: dict[str, list[Any]] = {c.name: [] for c in self._params.observers}
