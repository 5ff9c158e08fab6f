"""A shard's part of the draft model: its forward passes, and what its cache has of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.workers.backend import Backend, FlatBatch
from samplepool.workers.messages import Control, ShardSpec
from samplepool.workers.models.drafting import naming_draft
from samplepool.workers.step.draft_cache import DraftCache
from samplepool.workers.step.layout import ShardRow
from samplepool.workers.step.model_state import ModelState

# After a step that kept every draft, it has read neither the last draft nor the token after it.
_USUAL_BACKLOG = 2


@dataclass(kw_only=True)
class DraftRun:
    """One row's drafts for one step."""

    row: int
    state: ShardRow
    batch_index: int  # Its place in the sampling batch.
    most: int
    length: int  # Of its history.
    cached: int = 0  # The tokens that the draft model has read: the history, and then drafts.
    drafts: list[int] = field(default_factory=list)
    odds: float = 1.0  # That the target keeps all of `drafts`.

    def unread(self) -> Sequence[int]:
        return self.drafts[-1:] or self.state.tokens(self.cached, self.length)


class DraftModel:
    """`spec` is the draft model's own."""

    def __init__(self, spec: ShardSpec, backend: Backend, vocab_size: int) -> None:
        self.info = backend.info
        self.cache = DraftCache(backend.info)
        self._spec = spec
        self._backend = backend
        self._vocab_size = vocab_size
        self._state = ModelState(spec, backend)

    def control(self, control: Control) -> None:
        """It sleeps and wakes with the target. New weights and adapters are the target's alone."""
        if control.sleep_level:
            self.cache.clear()
        with naming_draft(self._spec.model):
            self._state.apply(Control(sleep_level=control.sleep_level))

    def catch_up(self, runs: Sequence[DraftRun], tables: NDArray[np.int32]) -> list[DraftRun]:
        """Read what it has missed of the rows. Returns those that it can now draft for.

        It reads no more than a step's budget of tokens, so a long history takes several steps.
        """
        budget = self._spec.max_num_batched_tokens
        for run in runs:  # One by one, so that a prompt that they share is read once.
            blocks = tables[run.state.slot]
            run.cached = self.cache.length(run.row, blocks, run.length - 1)
            if budget and run.length - run.cached > _USUAL_BACKLOG:
                tokens = run.state.tokens(run.cached, min(run.cached + budget, run.length - 1))
                self._execute([(run, tokens)], tables, wants_logits=False)
                budget -= len(tokens)
            self.cache.advance(run.row, blocks, run.cached)
        return [run for run in runs if run.length - run.cached <= _USUAL_BACKLOG]

    def next_logits(self, runs: Sequence[DraftRun], tables: NDArray[np.int32]) -> Tensor:
        """For each row, the logits of the token after its drafts."""
        return self._execute([(run, run.unread()) for run in runs], tables, wants_logits=True)

    def settle(self, run: DraftRun, accepted: int, tables: NDArray[np.int32]) -> None:
        length = min(run.cached, run.length + accepted)
        self.cache.advance(run.row, tables[run.state.slot], length)

    def _execute(
        self,
        chunks: Sequence[tuple[DraftRun, Sequence[int]]],
        tables: NDArray[np.int32],
        wants_logits: bool,
    ) -> Tensor:
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_tokens = []
        for run, tokens in chunks:
            token_ids += tokens
            positions += range(run.cached, run.cached + len(tokens))
            slots += [run.state.slot] * len(tokens)
            last_tokens.append(len(token_ids) - 1)
            run.cached += len(tokens)
        batch = FlatBatch(
            # The target's output layer may be padded further, and a prompt may hold such ids.
            token_ids=np.minimum(np.array(token_ids, np.int32), self._vocab_size - 1),
            positions=np.array(positions, np.int32),
            slots=np.array(slots, np.int32),
            sampled=np.array(last_tokens if wants_logits else [], np.int32),
            block_tables=tables,
        )
        return self._backend.execute(batch)
