"""A shard of any stage but a pipeline's last. It samples nothing: each step brings the tokens."""

from samplepool.sampling.results import Tensor
from samplepool.workers.messages import Join, Step, StepResult
from samplepool.workers.step.base import BaseRunner
from samplepool.workers.step.layout import RowTokens


class StageRunner(BaseRunner):
    def step(self, step: Step, hidden: Tensor | None = None) -> tuple[Tensor, StepResult]:
        """The activations for the next stage, and a result with no tokens."""
        self._begin(step)
        for row, tokens in step.drawn.items():
            self._table.rows[row].accept(tokens)
        self._table.apply(step, _tokens_of)
        _, flat = self._table.lay_out(step, step.drafts)
        expert_spans = self._expert_spans(step, flat)
        outgoing = self._backend.execute(flat, hidden).copy()
        self._meter.end_phase("forward")
        return outgoing, StepResult(
            step.epoch,
            step.number,
            routed_experts=self._routed_experts(flat, expert_spans),
            seconds=self._meter.seconds,
            compilations=self._meter.new_compilations(),
        )


def _tokens_of(join: Join) -> RowTokens:
    request = join.request
    return RowTokens(request.prompt_token_ids, list(request.output_token_ids), alternatives=0)
