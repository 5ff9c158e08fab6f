"""A shard of any stage but a pipeline's last. It samples nothing, and is told the tokens."""

from samplepool.sampling.results import Tensor
from samplepool.workers.backend import Backend
from samplepool.workers.messages import Join, ShardSpec, Step, StepResult
from samplepool.workers.step.layout import Tokens
from samplepool.workers.step.meter import Gauges
from samplepool.workers.step.row_table import RowTable


class Relay:
    def __init__(self, spec: ShardSpec, backend: Backend, gauges: Gauges) -> None:
        self.info = backend.info
        self._backend = backend
        self._gauges = gauges
        self._table = RowTable(spec, self.info.block_size)

    def step(self, step: Step, hidden: Tensor | None = None) -> tuple[Tensor, StepResult]:
        """The activations for the next stage, and a result that has only figures."""
        self._gauges.start()
        for row, tokens in step.drawn.items():
            self._table.rows[row].accept(tokens)
        _, flat = self._table.apply(step, _tokens_of)
        outgoing = self._backend.execute(flat, hidden).copy()
        self._gauges.end_phase("forward")
        seconds, count = self._gauges.seconds, self._gauges.new_compilations()
        return outgoing, StepResult(step.epoch, step.number, {}, {}, seconds, compilations=count)


def _tokens_of(join: Join) -> Tokens:
    return Tokens(join.request.prompt_token_ids, list(join.request.output_token_ids), 0)
