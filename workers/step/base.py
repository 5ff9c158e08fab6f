"""What the runners of all stages share: a back end, the rows, and the pool's control."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from samplepool.sampling.results import Tensor
from samplepool.workers.backend import Backend, FlatBatch
from samplepool.workers.messages import Control, RoutedExperts, ShardSpec, Step
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.model_state import ModelState
from samplepool.workers.step.routed_experts import ExpertRequests, TokenSpan, share_out
from samplepool.workers.step.row_table import RowTable
from samplepool.workers.transport.rpc import Calls


class BaseRunner(ABC):
    def __init__(self, spec: ShardSpec, backend: Backend, meter: StepMeter) -> None:
        self.info = backend.info
        self._backend = backend
        self._meter = meter
        self._table = RowTable(spec, self.info)
        self._expert_requests = ExpertRequests()
        self._control = Control()
        self._model = ModelState(spec, backend)

    @abstractmethod
    def step(self, step: Step, hidden: Tensor | None = None) -> Any:
        """Run a step to its end. `hidden` comes from the stage before, if there is one."""

    def replies(self, calls: Calls) -> Iterator[Any]:
        """Run the steps that come over a socket."""
        while True:
            yield self.step(*calls.take())

    def stage(self, control: Control | None) -> None:
        """Read the weights that a coming `control` brings, or with None drop them again.

        Another thread calls it, while steps go on.
        """
        self._model.stage(control)

    def control(self, control: Control) -> int:
        """Take on the state that the pool wants, and acknowledge it by its number."""
        self._model.apply(control)
        self._control = control
        return control.number

    def _begin(self, step: Step) -> None:
        # The pool's caller has been told that the device is idle, and may be using it.
        if self._control.is_idle:
            raise RuntimeError(f"step {step.number} came while the shard was paused or asleep")
        self._meter.start()

    def _expert_spans(self, step: Step, flat: FlatBatch) -> dict[int, TokenSpan]:
        """The tokens whose experts this shard reports. Call it for every step."""
        if self.info.vocabulary.start > 0:  # Every shard of a stage routes alike.
            return {}
        return self._expert_requests.spans(step, self._table.rows, flat)

    def _routed_experts(
        self, flat: FlatBatch, spans: Mapping[int, TokenSpan]
    ) -> dict[int, RoutedExperts]:
        """The back end must have just run `flat`."""
        if not spans:
            return {}
        return share_out(self._backend.routed_experts(len(flat.token_ids)), spans)
