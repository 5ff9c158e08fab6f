"""Lay a step's rows out as one flat batch, and note what each vector of logits is for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch
from samplepool.workers.step.row_states import RowStates


class RowTokens(NamedTuple):
    prompt: Sequence[int]
    output: list[int]
    alternatives: int  # How many of the likeliest tokens to report with each prompt logprob.


@dataclass(kw_only=True)
class ShardRow:
    """What a shard keeps of one row of the batch."""

    slot: int  # Its index in the block tables.
    history: RowTokens
    computed: int  # How many tokens of the history are in the KV cache.
    score_from: int | None  # See `Join`.
    samples: bool
    blocks: int = 0  # How many KV blocks it has been given.
    window_blocks: int = 0
    states: RowStates | None = None  # If the shard has recurrent layers.
    draw_index: int | None = None  # Where its next token is in a draw that is still on the device.

    def tokens(self, start: int, stop: int) -> list[int]:
        """A slice of its history."""
        prompt = self.history.prompt
        past_prompt = slice(max(start - len(prompt), 0), max(stop - len(prompt), 0))
        return [*prompt[start:stop], *self.history.output[past_prompt]]

    def take(self, count: int) -> list[int]:
        """Up to `count` tokens that are not cached yet, which from here on count as cached.

        A row that has failed got no new token, and so has none to give. For a token that is still
        on the device, see `FlatBatch.drawn`.
        """
        tokens = self.tokens(self.computed, self.computed + count)
        if count and not tokens and self.draw_index is not None:
            tokens = [~self.draw_index]
        self.computed += len(tokens)
        return tokens

    def accept(self, drawn: Sequence[int]) -> None:
        """Add tokens to the output. All but the last were drafts, and so are cached already."""
        self.history.output.extend(drawn)
        self.computed += len(drawn) - 1
        self.draw_index = None

    def rewind(self, length: int) -> None:
        """See `Step.rewound`. Accepted drafts after the first `length` tokens will run again."""
        self.computed = length
        if self.states:
            self.states.rewind(length)

    def give_up_draw(self) -> bool:
        """The draw at `draw_index` brought no token. Returns whether a step has run it anyway."""
        self.draw_index = None
        has_run = self.computed > len(self.history.prompt) + len(self.history.output)
        self.computed -= has_run
        return has_run


class SampledRow(NamedTuple):
    """A row that draws in this step. It has one vector of logits, and one more for each draft."""

    row: int
    state: ShardRow
    batch_index: int  # Its place in the sampling batch.
    drafts: Sequence[int]


class ScoredToken(NamedTuple):
    """A token of a prompt that gets its logprob in this step. It has one vector of logits."""

    row: int
    token_id: int
    alternatives: int


@dataclass
class StepLayout:
    """Collects a step's tokens row by row.

    The model gives the logits for `sampled_rows` first, and then those for `scored_tokens`.
    """

    sampled_rows: list[SampledRow] = field(default_factory=list)
    scored_tokens: list[ScoredToken] = field(default_factory=list)
    _token_ids: list[int] = field(default_factory=list)
    _positions: list[int] = field(default_factory=list)
    _slots: list[int] = field(default_factory=list)
    _states: list[tuple[int, int]] = field(default_factory=list)
    # Indices into `_token_ids`, of the tokens whose logits are needed for each purpose.
    _sampled_from: list[int] = field(default_factory=list)
    _scored_from: list[int] = field(default_factory=list)

    def add(self, row: int, index: int, state: ShardRow, count: int, drafts: Sequence[int]) -> None:
        """Add the row's next `count` tokens, and its drafts if those reach its history's end."""
        start = state.computed
        first = len(self._token_ids)
        history = state.history
        tokens = state.take(count)
        if not tokens:
            return
        if state.score_from is not None:
            # A token's logprob comes from the logits of the one before it.
            for position in range(state.score_from, min(state.computed + 1, len(history.prompt))):
                token_id = history.prompt[position]
                self.scored_tokens.append(ScoredToken(row, token_id, history.alternatives))
                self._scored_from.append(first + position - 1 - start)
                state.score_from = position + 1
        if state.samples and state.computed >= len(history.prompt) + len(history.output):
            last = first + len(tokens) - 1
            self._sampled_from += range(last, last + 1 + len(drafts))
            self.sampled_rows.append(SampledRow(row, state, index, drafts))
            tokens += drafts
        self._token_ids += tokens
        self._positions += range(start, start + len(tokens))
        self._slots += [state.slot] * len(tokens)
        if state.states:
            self._states += state.states.run(start, start + len(tokens))

    def flat(
        self,
        block_tables: NDArray[np.int32],
        adapter_by_slot: NDArray[np.int32] | None = None,
        window_tables: NDArray[np.int32] | None = None,
    ) -> FlatBatch:
        slots = np.array(self._slots, np.int32)
        return FlatBatch(
            token_ids=np.array(self._token_ids, np.int32),
            positions=np.array(self._positions, np.int32),
            slots=slots,
            sampled=np.array(self._sampled_from + self._scored_from, np.int32),
            block_tables=block_tables,
            adapters=None if adapter_by_slot is None else adapter_by_slot[slots],
            window_tables=window_tables,
            states=np.array(self._states, np.int32) if self._states else None,
        )
