"""Cut a model into its embedding, its layers and its head, and find out what each one reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import Ops
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Weight

Forward = Callable[[Architecture, Ops[Any], Any], Any]


@dataclass(frozen=True)
class Parameter:
    """One array on the mesh. Device d holds `slices[d]`, padded with zeros to `rows`."""

    slices: tuple[Weight, ...]
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        """On one device."""
        return self.rows, *self.slices[0].shape[1:]


@dataclass(frozen=True)
class Piece:
    """A part of the forward pass that is compiled as one graph."""

    forward: Forward
    parameters: tuple[Parameter, ...]
    rope: Rope | None
    layers: tuple[int, ...]  # Those whose caches it uses, in order.
    signature: tuple[object, ...]  # Pieces with equal ones can run the same graph.


def embedding(views: Sequence[Architecture], table_rows: int) -> Piece:
    return _inspect(views, lambda model, ops, x: model.forward(ops, None, range(0)), table_rows)


def layers(views: Sequence[Architecture], indices: range) -> Piece:
    return _inspect(views, lambda model, ops, x: model.apply_layers(ops, x, indices))


def head(views: Sequence[Architecture], table_rows: int) -> Piece:
    end = views[0].shape.layers
    return _inspect(views, lambda model, ops, x: model.forward(ops, x, range(end, end)), table_rows)


def _inspect(views: Sequence[Architecture], forward: Forward, table_rows: int = 0) -> Piece:
    """`views` has the model as each device sees it. The vocabulary's tables get `table_rows`."""
    logs = [OpsLog() for _ in views]
    for model, log in zip(views, logs, strict=True):
        forward(model, log, ())
    shape = views[0].shape
    parameters = []
    for slices in zip(*(log.weights for log in logs), strict=True):
        is_table = slices[0].shape == (shape.vocab_size, shape.hidden) and all(
            weight.rows == model.vocabulary for weight, model in zip(slices, views, strict=True)
        )
        rows = max(len(weight.rows) for weight in slices)
        if is_table:
            rows = max(rows, table_rows)
        parameters.append(Parameter(slices, rows))
    first = logs[0]
    return Piece(
        forward=forward,
        parameters=tuple(parameters),
        rope=first.ropes[0] if first.ropes else None,
        layers=tuple(first.caches),
        signature=(*first.calls, *(parameter.shape for parameter in parameters)),
    )
