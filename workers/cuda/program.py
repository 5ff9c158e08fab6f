"""A recorded forward pass: a list of calls, each of which launches a kernel or two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samplepool.workers.cuda.inputs import CudaInputs


class CudaValue(NamedTuple):
    """Some columns of what a call gives. Call 0 stands for the program's own input."""

    call: int
    columns: slice | None = None
    rope_table: torch.Tensor | None = None  # RoPE's table, which attention has yet to apply.

    def part(self, columns: range) -> "CudaValue":
        """Some of its columns. Kernels read them where they are."""
        first = self.columns.start if self.columns else 0
        return self._replace(columns=slice(first + columns.start, first + columns.stop))


INCOMING = CudaValue(0)


class CudaProgram:
    """Each call gets the step's `CudaInputs` and its operands. The last one gives the result."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., Any], tuple[CudaValue | None, ...]]] = []
        self._last_reader: dict[int, int] = {}

    def add(self, function: Callable[..., Any], *operands: CudaValue | None) -> CudaValue:
        """The function gives a tensor, or else something that only its readers understand."""
        assert all(operand.rope_table is None for operand in operands if operand)
        self._calls.append((function, operands))
        self._last_reader |= {operand.call: len(self._calls) for operand in operands if operand}
        return CudaValue(len(self._calls))

    def run(self, inputs: CudaInputs, incoming: torch.Tensor | None) -> torch.Tensor:
        # By call. Each result is freed after its last reader, so that its memory is reused.
        results = {} if incoming is None else {INCOMING.call: incoming}
        for call, (function, operands) in enumerate(self._calls, 1):
            results[call] = function(inputs, *(_select(results, operand) for operand in operands))
            for operand in filter(None, operands):
                if self._last_reader[operand.call] == call:
                    results.pop(operand.call, None)
        return results[len(self._calls)]


def _select(results: dict[int, torch.Tensor], value: CudaValue | None) -> torch.Tensor | None:
    if value is None:
        return None
    whole = results[value.call]
    return whole[:, value.columns] if value.columns else whole
