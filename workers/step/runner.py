"""A shard's bookkeeping: apply a step's changes, run the model, sample, feed the tokens back."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.results import NOT_FINITE, Failure, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.settings import MASK
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.backend import Backend
from samplepool.workers.messages import Join, ShardSpec, Step, StepResult, TokenDetails
from samplepool.workers.step.base import BaseRunner
from samplepool.workers.step.grammar_queue import GrammarQueue
from samplepool.workers.step.layout import Drawing, Scoring, Tokens
from samplepool.workers.step.meter import StepMeter


class Runner(BaseRunner):
    def __init__(
        self,
        spec: ShardSpec,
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

    def step(self, step: Step, hidden: Tensor | None = None) -> StepResult:
        """`hidden` comes from the stage before, if there is one."""
        self._begin(step)
        if left := set(step.left):
            self._batch.filter([at for at, row in enumerate(self._table.rows) if row not in left])
        self._grammars.apply(step)
        layout, flat = self._table.apply(step, self._seat)
        if not len(flat.token_ids):
            compiled = self._grammars.finished(idle=True)
            return StepResult(step.epoch, step.number, compiled_grammars=compiled)

        drafts = [drawing.drafts for drawing in layout.drawing] if step.drafts else None
        snapshot = self._batch.snapshot([drawing.place for drawing in layout.drawing], drafts)
        # Only a grammar's mask is filled without the GIL, which the kernels' threads need to start.
        has_grammar = snapshot.needs & MASK and any(row.grammar for row in snapshot.histories)
        masks = self._mask_thread.submit(lambda: snapshot.masks) if has_grammar else None
        logits = self._backend.execute(flat, hidden)
        self._meter.end_phase("forward")
        if masks:
            masks.result()

        errors: dict[int, Failure] = {}
        scores = self._score(logits[len(snapshot) :], layout.scoring, errors)
        tokens, details = self._draw(logits[: len(snapshot)], snapshot, layout.drawing, errors)
        self._meter.end_phase("sample")
        if self.info.vocabulary.start:
            details, scores = {}, {}
        return StepResult(
            step.epoch,
            step.number,
            tokens=tokens,
            errors=errors,
            details=details,
            prompt_logprobs=scores,
            compiled_grammars=self._grammars.finished(idle=False),
            seconds=self._meter.seconds,
            compilations=self._meter.new_compilations(),
        )

    def _seat(self, join: Join) -> Tokens:
        """The batch and the table share one list of output."""
        self._batch.add(join.request)
        history = self._batch.history(len(self._batch) - 1)
        return Tokens(history.prompt, history.output, join.request.params.prompt_logprobs or 0)

    def _score(
        self, logits: Tensor, scoring: list[Scoring], errors: dict[int, Failure]
    ) -> dict[int, list[Logprobs]]:
        if not scoring:
            return {}
        scores = defaultdict(list)
        rows, token_ids, alternatives = zip(*scoring, strict=True)
        scored = self._sampler.score(logits, token_ids, alternatives)
        for row, logprobs in zip(rows, scored, strict=True):
            if logprobs is None:
                errors[row] = NOT_FINITE
            elif row not in errors:
                scores[row].append(logprobs)
        return dict(scores)

    def _draw(
        self, logits: Tensor, snapshot: Snapshot, drawing: list[Drawing], errors: dict[int, Failure]
    ) -> tuple[dict[int, list[int]], dict[int, list[TokenDetails]]]:
        """Each row's tokens. A draft is accepted exactly when it is the token that was drawn."""
        if not drawing:
            return {}, {}
        result = self._sampler.sample(logits, snapshot)
        drawn, first = result.token_ids.tolist(), 0
        reported = {*result.logprobs, *result.sampling_masks, *result.observations}
        tokens, details = {}, {}
        for row, _, drafts in drawing:
            kept = []
            for at, draft in enumerate([*drafts, None], first):
                if row in errors or at in result.errors:
                    errors[row] = errors.get(row) or result.errors[at]
                    break
                kept.append(drawn[at])
                if drawn[at] != draft:
                    break
            if kept:
                tokens[row] = kept
                self._table.rows[row].accept(kept)
            if kept and first in reported:
                details[row] = [_details(result, at) for at in range(first, first + len(kept))]
            first += 1 + len(drafts)
        return tokens, details


def _details(result: SampleResult, row: int) -> TokenDetails:
    told = result.logprobs, result.sampling_masks, result.observations
    return TokenDetails._make(by_row.get(row) for by_row in told)
