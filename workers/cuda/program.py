"""A recorded forward pass: a list of calls, each of which launches a kernel or two."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from samplepool.workers.cuda.inputs import Inputs


class Value(NamedTuple):
    """Some columns of what a call gives. Call 0 stands for the program's own input."""

    call: int
    columns: slice | None = None
    waves: torch.Tensor | None = None  # RoPE's table, which attention has yet to apply.


INCOMING = Value(0)


class Program:
    """Each call gets the step's `Inputs` and its operands. The last one gives the result."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., torch.Tensor], tuple[Value, ...]]] = []
        self._last_reader: dict[int, int] = {}

    def add(self, function: Callable[..., torch.Tensor], *operands: Value) -> Value:
        self._calls.append((function, operands))
        self._last_reader |= {operand.call: len(self._calls) for operand in operands}
        return Value(len(self._calls))

    def run(self, inputs: Inputs, incoming: torch.Tensor | None) -> torch.Tensor:
        held = {} if incoming is None else {INCOMING.call: incoming}
        for call, (function, operands) in enumerate(self._calls, 1):
            held[call] = function(
                inputs,
                *(held[x.call][:, x.columns] if x.columns else held[x.call] for x in operands),
            )
            for operand in operands:
                if self._last_reader[operand.call] == call:
                    held.pop(operand.call, None)
        return held[len(self._calls)]
