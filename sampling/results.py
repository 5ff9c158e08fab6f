"""What a sampler gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Tensor = Any  # A torch tensor or a NumPy array. Results are of the kind that the logits were.

NO_TOKEN = -1
MAX_MASK_TOKENS = 4096


class Failure(str):
    """Why a row has no token. `code` is for programs."""

    code = "bad_logits"


class GrammarFailure(Failure):
    code = "grammar_failed"


class PluginFailure(Failure):
    code = "plugin_failed"


NOT_FINITE = Failure("the logits hold NaN or +inf")
NOTHING_LEFT = Failure("no token is left to draw: every logit is -inf")


class Logprobs(NamedTuple):
    """One token's logprob, then the likeliest tokens, best first and lower id first on a tie.

    A rank counts the tokens that are at least as likely.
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
