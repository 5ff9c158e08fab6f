"""A recorded forward pass: a list of calls, each of which launches a kernel or two."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from samplepool.workers.cuda.inputs import CudaInputs


class CudaValue(NamedTuple):
    """Some columns of what a call gives. Call 0 stands for the program's own input."""

    call: int
    columns: slice | None = None
    rope_table: torch.Tensor | None = None  # RoPE's table, which attention has yet to apply.


INCOMING = CudaValue(0)


class CudaProgram:
    """Each call gets the step's `CudaInputs` and its operands. The last one gives the result."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., torch.Tensor], tuple[CudaValue, ...]]] = []
        self._last_reader: dict[int, int] = {}

    def add(self, function: Callable[..., torch.Tensor], *operands: CudaValue) -> CudaValue:
        self._calls.append((function, operands))
        self._last_reader |= {operand.call: len(self._calls) for operand in operands}
        return CudaValue(len(self._calls))

    def run(self, inputs: CudaInputs, incoming: torch.Tensor | None) -> torch.Tensor:
        # By call. Each result is freed after its last reader, so that its memory is reused.
        results = {} if incoming is None else {INCOMING.call: incoming}
        for call, (function, operands) in enumerate(self._calls, 1):
            results[call] = function(inputs, *(_select(results, operand) for operand in operands))
            for operand in operands:
                if self._last_reader[operand.call] == call:
                    results.pop(operand.call, None)
        return results[len(self._calls)]


def _select(results: dict[int, torch.Tensor], value: CudaValue) -> torch.Tensor:
    whole = results[value.call]
    return whole[:, value.columns] if value.columns else whole
