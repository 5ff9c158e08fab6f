"""Lay a step's rows out as one flat batch, and note what each row of logits is for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch


class Tokens(NamedTuple):
    prompt: Sequence[int]
    output: list[int]
    alternatives: int  # For the prompt's logprobs.


@dataclass
class Row:
    slot: int
    history: Tokens
    computed: int
    scored: int | None  # See `Join`.
    samples: bool
    blocks: int = 0

    def take(self, count: int) -> list[int]:
        """Up to `count` tokens that are not cached yet. A row that has failed has none."""
        prompt, output = self.history.prompt, self.history.output
        start, stop = self.computed, self.computed + count
        past_prompt = slice(max(start - len(prompt), 0), max(stop - len(prompt), 0))
        tokens = [*prompt[start:stop], *output[past_prompt]]
        self.computed += len(tokens)
        return tokens

    def accept(self, drawn: Sequence[int]) -> None:
        """All but the last were drafts, and so are cached already."""
        self.history.output.extend(drawn)
        self.computed += len(drawn) - 1


class Drawing(NamedTuple):
    """It has one row of logits, and one more for each draft."""

    row: int
    place: int  # in the sampling batch
    drafts: Sequence[int]


class Scoring(NamedTuple):
    row: int
    token_id: int
    alternatives: int


@dataclass
class Layout:
    """The logits of `drawing` come first, then those of `scoring`."""

    drawing: list[Drawing] = field(default_factory=list)
    scoring: list[Scoring] = field(default_factory=list)
    _token_ids: list[int] = field(default_factory=list)
    _positions: list[int] = field(default_factory=list)
    _slots: list[int] = field(default_factory=list)
    _drawn_from: list[int] = field(default_factory=list)
    _scored_from: list[int] = field(default_factory=list)

    def add(self, row: int, index: int, state: Row, count: int, drafts: Sequence[int]) -> None:
        start, first, history = state.computed, len(self._token_ids), state.history
        tokens = state.take(count)
        if not tokens:
            return
        if state.scored is not None:
            # A token's logprob comes from the logits of the one before it.
            for position in range(state.scored, min(state.computed + 1, len(history.prompt))):
                self.scoring.append(Scoring(row, history.prompt[position], history.alternatives))
                self._scored_from.append(first + position - 1 - start)
                state.scored = position + 1
        if state.samples and state.computed == len(history.prompt) + len(history.output):
            last = first + len(tokens) - 1
            self._drawn_from += range(last, last + 1 + len(drafts))
            self.drawing.append(Drawing(row, index, drafts))
            tokens += drafts
        self._token_ids += tokens
        self._positions += range(start, start + len(tokens))
        self._slots += [state.slot] * len(tokens)

    def flat(self, block_tables: NDArray[np.int32]) -> FlatBatch:
        wanted = self._drawn_from + self._scored_from
        columns = (self._token_ids, self._positions, self._slots, wanted)
        return FlatBatch._make([*(np.array(column, np.int32) for column in columns), block_tables])
