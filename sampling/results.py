"""What a sampler gives back, and how the samplers build logprobs from their arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Array

Logits = NDArray[np.float32]
Tensor = Any  # A torch tensor or a NumPy array. Results are of the kind that the logits were.

NO_TOKEN = -1
MAX_MASK_TOKENS = 4096  # The most ids that a sampling mask lists.
MAX_NAMED_TOKENS = 128  # The most ids in `logprob_token_ids`.


class Failure(str):
    """Why a row has no token. The string is for people, and `code` for programs."""

    code = "bad_logits"


class GrammarFailure(Failure):
    code = "grammar_failed"


class PluginFailure(Failure):
    code = "plugin_failed"


NOT_FINITE = Failure("the logits hold NaN or +inf")
NOTHING_LEFT = Failure(
    "no token is left to draw: every logit is -inf; a grammar or allowed_token_ids may need a "
    "token that bad words, no_repeat_ngram_size or a plugin bans"
)


class Logprobs(NamedTuple):
    """One token's logprob, then the likeliest tokens, best first and lower id first on a tie.

    A rank counts the tokens that are at least as likely. If the row names tokens in
    `logprob_token_ids`, those are listed in place of the likeliest, in the row's order.
    """

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]
    top_ranks: list[int]


class Survivors(NamedTuple):
    """The ids that a draw chose from, ascending. If `truncated`, only the likeliest of them."""

    token_ids: list[int]
    truncated: bool


@dataclass(frozen=True)
class SampleResult:
    """One id a row. A row that failed has the id -1, and its reason in `errors`.

    The other fields have an entry for each row that asked and did not fail.
    """

    token_ids: Tensor
    errors: Mapping[int, Failure]
    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)
    sampling_masks: Mapping[int, Survivors] = field(default_factory=dict)
    observations: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)


def with_named(
    found: Logprobs, token_ids: Array, logprobs: Array, ranks: Array, vocab_size: int
) -> Logprobs:
    """List one row's named tokens, which are padded with NO_TOKEN. An impossible one ranks last."""
    named = token_ids != NO_TOKEN
    if not named.any():
        return found
    return found._replace(
        top_token_ids=token_ids[named].tolist(),
        top_logprobs=logprobs[named].tolist(),
        top_ranks=np.where(logprobs == -np.inf, vocab_size, ranks)[named].tolist(),
    )


def tied_ranks(logits: Array, last: Array, last_rank: Array) -> Array:
    """The ranks of [rows, n] falling `logits`: for example 1, 3, 3 for the logits 5, 4, 4.

    Ties with a row's `last` logit may go on past the n listed, so the caller gives their rank.
    """
    most = logits.shape[1]
    ranks = np.tile(np.arange(1, most + 1), (len(logits), 1))
    ranks[:, :-1][logits[:, :-1] == logits[:, 1:]] = most  # Ties share the rank of their last.
    ranks = np.minimum.accumulate(ranks[:, ::-1], axis=1)[:, ::-1]
    return np.where(logits == last[:, None], last_rank[:, None], ranks)


def build_logprobs(
    chosen: Iterable[tuple[float, int]], ids: Array, values: Array, ranks: Array, sizes: Array
) -> list[Logprobs]:
    """Join each row's `chosen` logprob and rank with the first `sizes` of its alternatives."""
    rows = zip(chosen, sizes.tolist(), ids.tolist(), values.tolist(), ranks.tolist(), strict=True)
    return [
        Logprobs(
            logprob=logprob,
            rank=rank,
            top_token_ids=top_ids[:size],
            top_logprobs=top_logprobs[:size],
            top_ranks=top_ranks[:size],
        )
        for (logprob, rank), size, top_ids, top_logprobs, top_ranks in rows
    ]
