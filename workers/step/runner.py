"""A shard's bookkeeping: apply a step's changes, run the model, sample, feed the tokens back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.results import NOT_FINITE, Failure, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.settings import MASK
from samplepool.sampling.snapshot import Masks, Snapshot
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.backend import Backend, FlatBatch
from samplepool.workers.messages import (
    Join,
    RoutedExperts,
    ShardSpec,
    Step,
    StepResult,
    TokenDetails,
)
from samplepool.workers.step.base import BaseRunner
from samplepool.workers.step.grammar_queue import IDLE_WAIT, GrammarQueue
from samplepool.workers.step.layout import RowTokens, SampledRow, ScoredToken, StepLayout
from samplepool.workers.step.mask_scheduler import MaskScheduler
from samplepool.workers.step.meter import StepMeter

if TYPE_CHECKING:
    from samplepool.sampling.grammar.grammar import GrammarState


class Runner(BaseRunner):
    """A shard of the last stage, or of the only one: it runs the model and draws the tokens.

    All the shards of the stage get the same steps and draw the same tokens, so each adds them to
    its rows without being told. A row's failure is reported in the result, and is not raised.
    """

    def __init__(
        self,
        spec: ShardSpec,
        *,
        vocabulary: Vocabulary,
        plugins: Plugins,
        backend: Backend,
        sampler: Sampler,
        meter: StepMeter,
    ) -> None:
        super().__init__(spec, backend, meter)
        self._sampler = sampler
        self._batch = SamplingBatch.over(vocabulary, plugins)  # Its order is the row table's.
        self._grammars = GrammarQueue(vocabulary)
        self._mask_thread = ThreadPoolExecutor(1, "samplepool-masks")
        self._masks = MaskScheduler()
        self._grammar_states: dict[int, GrammarState] = {}  # By row.
        # Rows with a grammar that drew nothing. Only the driver hears whether a mask was late.
        self._stalled: dict[int, GrammarState] = {}

    def step(self, step: Step, hidden: Tensor | None = None) -> StepResult:
        self._begin(step)
        layout, flat = self._apply_changes(step)
        expert_spans = self._expert_spans(step, flat)
        if not len(flat.token_ids):
            return self._idle_result(step)

        snapshot = self._snapshot(step, layout.sampled_rows)
        masks = self._start_masks(snapshot)
        logits = self._backend.execute(flat, hidden)
        self._meter.end_phase("forward")
        if masks:
            self._masks.end_forward()
            masks.result()

        errors: dict[int, Failure] = {}
        scores = self._score(logits[len(snapshot) :], layout.scored_tokens, errors)
        drawn = self._sampler.sample(logits[: len(snapshot)], snapshot) if len(snapshot) else None
        self._meter.end_phase("sample")
        return self._result(
            step,
            layout.sampled_rows,
            drawn=drawn,
            scores=scores,
            errors=errors,
            routed_experts=self._routed_experts(flat, expert_spans),
            seconds=self._meter.seconds,
        )

    def _idle_result(self, step: Step) -> StepResult:
        ready = self._ready_grammars(idle=True)
        return StepResult(step.epoch, step.number, compiled_grammars=ready)

    def _result(
        self,
        step: Step,
        sampled_rows: list[SampledRow],
        *,
        drawn: SampleResult | None,
        scores: dict[int, list[Logprobs]],
        errors: dict[int, Failure],
        routed_experts: dict[int, RoutedExperts],
        seconds: dict[str, float],
    ) -> StepResult:
        """Add the drawn tokens to their rows, and report on the step."""
        tokens, details = _accept(drawn, sampled_rows, errors) if drawn else ({}, {})
        for row in errors:
            if row in self._grammar_states and row not in tokens:
                self._stalled[row] = self._grammar_states[row]
        is_first_shard = self.info.vocabulary.start == 0  # Others would only repeat its reports.
        return StepResult(
            step.epoch,
            step.number,
            tokens=tokens,
            errors=errors,
            details=details if is_first_shard else {},
            prompt_logprobs=scores if is_first_shard else {},
            routed_experts=routed_experts,
            compiled_grammars=self._ready_grammars(idle=False),
            seconds=seconds,
            compilations=self._meter.new_compilations(),
        )

    def _apply_changes(self, step: Step) -> tuple[StepLayout, FlatBatch]:
        if left := set(step.left):
            staying = [index for index, row in enumerate(self._table.rows) if row not in left]
            self._batch.filter(staying)
            for row in left & self._grammar_states.keys():
                self._masks.forget(self._grammar_states.pop(row))
                self._stalled.pop(row, None)
        for row in step.retried:
            self._stalled.pop(row, None)
        self._grammars.apply(step)
        self._table.apply(step, self._add_to_batch)
        return self._table.lay_out(step, self._drafts(step))

    def _drafts(self, step: Step) -> Mapping[int, Sequence[int]]:
        """By row. The step's changes have been applied."""
        return step.drafts

    def _ready_grammars(self, idle: bool) -> dict[int, Failure | None]:
        """See `StepResult.compiled_grammars`. An `idle` shard waits briefly for news."""
        if idle and self._stalled:
            self._masks.wait_for_any(list(self._stalled.values()), IDLE_WAIT)
        ready = self._grammars.finished(idle and not self._stalled)
        for row, state in self._stalled.items():
            if self._masks.is_ready(state):
                ready[row] = None
        return ready

    def _add_to_batch(self, join: Join) -> RowTokens:
        """The batch and the row table share one list of output, so a token is added only once."""
        self._batch.add(join.request)
        history = self._batch.history(len(self._batch) - 1)
        if history.grammar:
            self._grammar_states[join.row] = history.grammar
        alternatives = join.request.params.prompt_logprobs or 0
        return RowTokens(history.prompt, history.output, alternatives)

    def _snapshot(self, step: Step, sampled_rows: list[SampledRow]) -> Snapshot:
        has_drafts = step.drafts or step.draft_order
        drafts = [sampled.drafts for sampled in sampled_rows] if has_drafts else None
        snapshot = self._batch.snapshot([sampled.batch_index for sampled in sampled_rows], drafts)
        return self._with_mask_scheduler(snapshot)

    def _with_mask_scheduler(self, snapshot: Snapshot) -> Snapshot:
        if snapshot.needs & MASK and any(row.grammar for row in snapshot.histories):
            return replace(snapshot, mask_source=self._masks.masks)
        return snapshot

    def _start_masks(self, snapshot: Snapshot) -> Future[Masks] | None:
        """Have another thread fill the grammars' masks during the forward pass."""
        # Other masks are left for later. Filling them holds the GIL, without which the kernels'
        # threads cannot start.
        if not snapshot.mask_source:
            return None
        grammars = {state.grammar for state in self._grammar_states.values()}
        all_have_one = len(self._grammar_states) == len(self._table.rows)
        self._masks.begin_step(is_alone=all_have_one and len(grammars) == 1)
        return self._mask_thread.submit(lambda: snapshot.masks)

    def _score(
        self, logits: Tensor, scored_tokens: list[ScoredToken], errors: dict[int, Failure]
    ) -> dict[int, list[Logprobs]]:
        """Each row's prompt logprobs. It adds the rows whose logits are broken to `errors`."""
        if not scored_tokens:
            return {}
        scores = defaultdict(list)
        rows, token_ids, alternatives = zip(*scored_tokens, strict=True)
        scored = self._sampler.score(logits, token_ids, alternatives)
        for row, logprobs in zip(rows, scored, strict=True):
            if logprobs is None:
                errors[row] = NOT_FINITE
            elif row not in errors:
                scores[row].append(logprobs)
        return dict(scores)


def _accept(
    result: SampleResult, sampled_rows: list[SampledRow], errors: dict[int, Failure]
) -> tuple[dict[int, list[int]], dict[int, list[TokenDetails]]]:
    """Give each row its new tokens, and return them with their details. It adds to `errors`.

    A draft is accepted exactly when it is the token that was drawn. If a row has the drafts
    [5, 9] and draws [5, 7, 2], it keeps [5, 7]: the 2 was drawn after a 9 that never came.
    """
    drawn = result.token_ids.tolist()
    reported = {*result.logprobs, *result.sampling_masks, *result.observations}
    tokens = {}
    details = {}
    first = 0  # The index of the row's first vector of logits.
    for row, state, _, drafts in sampled_rows:
        kept = []
        for index, draft in enumerate([*drafts, None], first):
            if row in errors or index in result.errors:
                errors[row] = errors.get(row) or result.errors[index]
                break
            kept.append(drawn[index])
            if drawn[index] != draft:
                break
        if kept:
            tokens[row] = kept
            state.accept(kept)
            if first in reported:
                details[row] = [_details(result, at) for at in range(first, first + len(kept))]
        first += 1 + len(drafts)
    return tokens, details


def _details(result: SampleResult, index: int) -> TokenDetails:
    return TokenDetails(
        logprobs=result.logprobs.get(index),
        sampling_mask=result.sampling_masks.get(index),
        observations=result.observations.get(index),
    )
