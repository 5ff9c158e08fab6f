"""What a row is: its request, and the tokens that it has so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from samplepool.sampling.controls import Controls
from samplepool.sampling.noise import random_seed

if TYPE_CHECKING:
    from samplepool.sampling.grammar.grammar import GrammarState
    from samplepool.sampling.params import SamplingParams


@dataclass(frozen=True)
class SamplingRequest:
    """One choice of a request, which becomes one row of a `SamplingBatch`.

    Nothing is checked here: `SamplingBatch.add` raises InvalidParameterError for a bad value.

    Args:
        params: How to sample. If it has no seed, the request is given a random one.
        prompt_token_ids: The prompt, for the repetition penalty and for plugins.
        output_token_ids: The output so far, for a row that resumes. Its length is the position
            of the next draw.
        choice: Which of the request's `n` choices this is. Each choice has its own noise.
        forced_token_ids: The tokens of the output's first positions, which are then not drawn.
            All reports are about them, as if they had been drawn. Positions count from the
            start of the output, so they include `output_token_ids` and drafts.
    """

    params: "SamplingParams"
    prompt_token_ids: Sequence[int] = ()
    output_token_ids: Sequence[int] = ()
    choice: int = 0
    _fallback_seed: int = field(default_factory=random_seed, repr=False, compare=False)
    forced_token_ids: Sequence[int] = field(default=(), kw_only=True)

    @property
    def seed(self) -> int:
        """The seed that the draws use, as an unsigned 64-bit integer."""
        return self._fallback_seed if self.params.seed is None else self.params.seed % 2**64


class NgramBans:
    """Which tokens would repeat an n-gram. As in transformers, those of the prompt count too."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._size = size
        self._prompt_length = len(prompt)
        # The prompt and the output so far. It is replaced whole, since several threads may ask.
        self._tokens = np.array(prompt, np.int32)

    def after(self, output: Sequence[int], confirmed: int, drafts: Sequence[int]) -> list[int]:
        """The ids that are banned after the first `confirmed` of `output` and then `drafts`."""
        tokens = self._tokens
        if new := output[len(tokens) - self._prompt_length : confirmed]:
            tokens = np.concatenate([tokens, np.array(new, np.int32)])
            self._tokens = tokens
        tokens = tokens[: self._prompt_length + confirmed]
        if len(drafts):
            tokens = np.concatenate([tokens, np.asarray(drafts, np.int32)])
        if len(tokens) < self._size:
            return []
        # Where the n-grams end whose other tokens match the latest ones, as far as compared.
        if self._size == 1:
            ends = np.arange(len(tokens))
        else:
            ends = np.flatnonzero(tokens[self._size - 2 : -1] == tokens[-1]) + self._size - 1
        for back in range(2, self._size):
            if not len(ends):
                break
            ends = ends[tokens[ends - back] == tokens[-back]]
        banned: list[int] = np.unique(tokens[ends]).tolist()
        return banned


@dataclass(frozen=True, eq=False)
class History:
    """A row's request and tokens, as its batch holds them.

    `output` only ever grows, so a snapshot needs just its length to know an earlier state of it.
    """

    request: SamplingRequest
    controls: Controls
    prompt: tuple[int, ...]
    output: list[int]
    forced: tuple[int, ...]
    grammar: "GrammarState | None"

    @cached_property
    def ngram_bans(self) -> NgramBans:
        return NgramBans(self.request.params.no_repeat_ngram_size, self.prompt)
