"""A runner with a draft model, which draws with the noise that the target is about to use.

Two models that roughly agree then often draw the very same token, at any temperature. The target
checks these drafts as it does any others, so nothing here can change an output.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samplepool.sampling import settings as needs
from samplepool.sampling.results import Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot
from samplepool.workers.messages import Control, DraftOrder, ShardSpec, Step, StepResult
from samplepool.workers.step.draft_model import DraftModel, DraftRun
from samplepool.workers.step.runner import Runner

# Reports are about the target's logits, and users' plugins were written for those.
_TARGETS_OWN = needs.ANY_LOGPROBS | needs.SAMPLING_MASK | needs.OBSERVERS | needs.PROCESSORS


class DraftingRunner(Runner):
    """See `Runner`. The shards of a stage draw the same drafts, and stop at the same one."""

    def __init__(
        self, spec: ShardSpec, *, draft: DraftModel, draft_sampler: Sampler, **parts: Any
    ) -> None:
        super().__init__(spec, **parts)
        self.info = replace(self.info, draft_weight_bytes=draft.info.weight_bytes)
        self._draft = draft
        self._draft_sampler = draft_sampler
        self._runs: list[DraftRun] = []  # Those of the step under way.

    def step(self, step: Step, hidden: Tensor | None = None) -> StepResult:
        result = super().step(step, hidden)
        if not step.draft_order:
            return result
        for run in self._runs:
            accepted = max(len(result.tokens.get(run.row, ())) - 1, 0)
            self._draft.settle(run, accepted, self._table.block_tables)
        return replace(result, drafted={run.row: len(run.drafts) for run in self._runs})

    def control(self, control: Control) -> int:
        self._draft.control(control)
        return super().control(control)

    def _drafts(self, step: Step) -> Mapping[int, Sequence[int]]:
        self._draft.cache.apply(step)
        if not step.draft_order:
            return step.drafts
        self._runs = self._start_runs(step.draft_order)
        going = self._draft.catch_up(self._runs, self._table.block_tables)
        while going:
            going = self._add_a_draft(going, step.draft_order.least_odds)
        self._meter.end_phase("draft")
        return {**step.drafts, **{run.row: run.drafts for run in self._runs}}

    def _start_runs(self, order: DraftOrder) -> list[DraftRun]:
        return [
            DraftRun(
                row=row,
                state=state,
                batch_index=index,
                most=order.most[row],
                length=len(state.history.prompt) + len(state.history.output),
            )
            for index, (row, state) in enumerate(self._table.rows.items())
            if row in order.most
        ]

    def _add_a_draft(self, runs: list[DraftRun], least_odds: float) -> list[DraftRun]:
        """The runs are equally long. Returns those that should get a further draft."""
        positions = 1 + len(runs[0].drafts)
        newest = slice(positions - 1, None, positions)
        snapshot = self._draft_snapshot(runs, newest)
        masks = self._start_masks(snapshot)
        logits = self._draft.next_logits(runs, self._table.block_tables)
        if masks:
            self._masks.end_forward()
            masks.result()
        drawn = self._draft_sampler.sample(np.repeat(logits, positions, axis=0), snapshot)

        going = []
        for run, index in zip(runs, range(len(snapshot))[newest], strict=True):
            if index in drawn.errors:  # If the target has the same trouble, it reports that.
                continue
            token = int(drawn.token_ids[index])
            run.drafts.append(token)
            # The draft model's own probability is close to how often the target agrees.
            run.odds *= math.exp(drawn.logprobs[index].logprob)
            has_room = len(run.drafts) < run.most and token not in self._batch.eos_token_ids
            if has_room and run.odds >= least_odds:
                going.append(run)
        return going

    def _draft_snapshot(self, runs: list[DraftRun], newest: slice) -> Snapshot:
        """Each row has a position for each of its drafts too, which is how penalties count them.

        Only the draws at the `newest` positions are used, so the others need no mask.
        """
        indices = [run.batch_index for run in runs]
        snapshot = self._batch.snapshot(indices, [run.drafts for run in runs])
        settings = snapshot.settings.copy()
        wanted = settings["needs"].astype(np.int64) & ~_TARGETS_OWN
        settings["needs"] = wanted & ~needs.MASK
        settings["needs"][newest] = wanted[newest] | needs.TEMPERATURE_LOGPROBS
        settings["logprobs"] = 0
        all_needs = int(np.bitwise_or.reduce(settings["needs"]))
        return self._with_mask_scheduler(replace(snapshot, settings=settings, needs=all_needs))
