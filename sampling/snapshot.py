"""A sampler's input: for each row of logits, a slot of the batch and a position in its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.history import History
from samplepool.sampling.plugins import BoundPlugin, PluginInput
from samplepool.sampling.primitives import Bitmask
from samplepool.sampling.results import NO_TOKEN, Failure
from samplepool.sampling.settings import FORCED, MASK, NAMED_LOGPROBS

if TYPE_CHECKING:
    from samplepool.sampling.grammar.grammar import GrammarPosition

_MaskSource = Callable[[Sequence["GrammarPosition"]], Sequence[Bitmask | Failure]]
_NO_ROWS = np.zeros(0, np.int64)


class SourceBatch(Protocol):
    """The `SamplingBatch` that a snapshot was taken of. A sampler may key a cache on it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def token_limit(self) -> int: ...


class Masks(NamedTuple):
    """For each row of logits, its allowed tokens or why its grammar failed.

    A row that is in neither may draw any token.
    """

    allowed: dict[int, Bitmask]
    failures: dict[int, Failure]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The rows of one sampling step, from `SamplingBatch.snapshot`.

    Later changes to the batch do not affect it. Its arrays and `histories` have an entry for each
    row of logits, so a row of the batch with two draft tokens appears three times.
    """

    batch: SourceBatch
    slots: NDArray[np.int64]
    positions: NDArray[np.int64]  # The output tokens before this draw, drafts included.
    settings: NDArray[Any]  # Records of settings.SETTINGS.
    histories: Sequence[History]
    needs: int  # The union of all rows' `needs` bits.
    # For each row of logits that comes after draft tokens: those tokens, which count as output.
    drafts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # Where the grammars' masks come from. By default they are made here, and all are waited for.
    mask_source: _MaskSource | None = None

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def masks(self) -> Masks:
        """One bitmask a row for its allow-list, bad words, `min_tokens` and grammar together.

        They do not depend on the logits, so another thread can fill them during the forward pass.
        """
        masks = Masks({}, {})
        rows = self.rows_with(MASK).tolist()
        grammar_masks = self._grammar_masks(rows) if rows else {}
        for row in rows:
            grammar_mask = grammar_masks.get(row)
            if isinstance(grammar_mask, Failure):
                masks.failures[row] = grammar_mask
                continue
            history = self.histories[row]
            recent = self.output(row, history.controls.longest_prefix)
            too_early = self.positions[row] < history.request.params.min_tokens
            repeats: Sequence[int] = ()
            if history.request.params.no_repeat_ngram_size:
                drafts = self.drafts.get(row, ())
                repeats = history.ngram_bans.after(history.output, self.confirmed(row), drafts)
            mask = history.controls.mask_after(
                history.prompt, recent, too_early, grammar_mask, repeats
            )
            if mask is not None:
                masks.allowed[row] = mask
        return masks

    @cached_property
    def forced(self) -> NDArray[np.int32] | None:
        """Each row's forced token, with NO_TOKEN for a row that draws. None if all rows draw."""
        if not self.needs & FORCED:
            return None
        token_ids = np.full(len(self), NO_TOKEN, np.int32)
        positions = self.positions.tolist()
        for row in self.rows_with(FORCED).tolist():
            forced = self.histories[row].forced
            if positions[row] < len(forced):
                token_ids[row] = forced[positions[row]]
        return token_ids if (token_ids != NO_TOKEN).any() else None

    @cached_property
    def draft_lists(self) -> Mapping[int, Sequence[int]]:
        """All the drafts of each row of the batch that has any, by its first row of logits."""
        return {row - len(tokens): tokens for row, tokens in self.drafts.items()}

    def named_tokens(self, rows: NDArray[np.int64]) -> NDArray[np.int32] | None:
        """These rows' `logprob_token_ids`, padded with NO_TOKEN. None if they have none."""
        if not self.needs & NAMED_LOGPROBS:
            return None
        lists = [self.histories[row].request.params.logprob_token_ids for row in rows.tolist()]
        token_ids = np.full((len(lists), max(map(len, lists), default=0)), NO_TOKEN, np.int32)
        for place, named in enumerate(lists):
            token_ids[place, : len(named)] = named
        return token_ids if token_ids.size else None

    def rows_with(self, needs: int) -> NDArray[np.int64]:
        """The rows that have any of these `needs` bits, ascending."""
        return np.flatnonzero(self.settings["needs"] & needs) if self.needs & needs else _NO_ROWS

    def confirmed(self, row: int) -> int:
        """How many output tokens come before the row's drafts."""
        return int(self.positions[row]) - len(self.drafts.get(row, ()))

    def output(self, row: int, last: int | None = None) -> tuple[int, ...]:
        """The output before this row's position, drafts included, or only its `last` tokens."""
        start = 0 if last is None else max(int(self.positions[row]) - last, 0)
        confirmed = self.confirmed(row)
        drafts = self.drafts.get(row, ())
        return (*self.histories[row].output[start:confirmed], *drafts[max(start - confirmed, 0) :])

    def plugin_input(self, row: int, calls: Sequence[BoundPlugin]) -> PluginInput:
        return PluginInput(calls, self.histories[row].prompt, partial(self.output, row))

    def _grammar_masks(self, rows: list[int]) -> dict[int, Bitmask | Failure]:
        positions = {}
        for row in rows:
            history = self.histories[row]
            if history.grammar:
                drafts = self.drafts.get(row, ())
                positions[row] = history.grammar, history.output, self.confirmed(row), drafts
        if not positions:
            return {}
        # Imported here so that only a process with a grammar loads llguidance.
        from samplepool.sampling.grammar.grammar import fill_masks_at_once

        source = self.mask_source or fill_masks_at_once
        return dict(zip(positions, source(list(positions.values())), strict=True))
