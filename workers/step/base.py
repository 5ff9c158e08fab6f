"""What the runners of all stages share: a back end, the rows, and the pool's control."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from samplepool.sampling.results import Tensor
from samplepool.workers.backend import Backend
from samplepool.workers.messages import Control, ShardSpec, Step
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.model_state import ModelState
from samplepool.workers.step.row_table import RowTable
from samplepool.workers.transport.rpc import Calls


class BaseRunner(ABC):
    def __init__(self, spec: ShardSpec, backend: Backend, meter: StepMeter) -> None:
        self.info = backend.info
        self._backend = backend
        self._meter = meter
        self._table = RowTable(spec, self.info.block_size)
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
