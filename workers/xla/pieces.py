"""Cut a model into its embedding, its layers and its head, and find out what each one reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import Activation, AttentionLayer, Experts, Ops
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight

Forward = Callable[[Architecture, Ops[Any], Any], Any]


@dataclass(frozen=True)
class Parameter:
    """One array on the mesh. Device d holds `slices[d]`, each padded with zeros to `rows`.

    That is one weight, or a stack of them along a first axis: a layer's experts, or its heads.
    """

    slices: tuple[tuple[Weight, ...], ...]
    rows: int
    is_stack: bool = False
    is_router: bool = False

    @property
    def first(self) -> Weight:
        """The architecture is traced as the first device sees it, and so asks for this one."""
        return self.slices[0][0]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (len(self.slices[0]),) if self.is_stack else ()

    @property
    def inputs(self) -> tuple[int, ...]:
        """Empty for a vector."""
        return self.first.read_shape[1:]

    @property
    def row_ranges(self) -> tuple[range, ...]:
        """For each device."""
        return tuple(own[0].rows for own in self.slices)


@dataclass(frozen=True)
class Piece:
    """A part of the forward pass that is compiled as one graph."""

    steps: tuple[Forward, ...]  # Their results are rounded alike, wherever the graphs end.
    parameters: tuple[Parameter, ...]
    merged: frozenset[Parameter]  # An adapter's factors are added to a copy of these.
    ropes: tuple[Rope, ...]
    # By layer, each cache that it uses, as each device sees it.
    caches: dict[int, tuple[AttentionLayer, ...]]
    column_ranges: tuple[tuple[range, ...], ...]  # For each call of `columns`, each device's.
    top_k: int  # The experts that a token takes in a layer, or 0 if the piece has no router.
    signature: tuple[object, ...]  # Pieces with equal ones can run the same graph.


class PieceLog(OpsLog):
    """It also notes which weights are stacked, and the rows that become constants of a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.stacks: list[tuple[Weight, ...]] = []
        self.head_stacks: list[tuple[Weight, ...]] = []

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Any:
        self.calls.append(tokens.rows)
        return super().embed(tokens, positions)

    def linear(
        self, x: Any, layer: Linear, activation: Activation | None = None, residual: Any = None
    ) -> Any:
        if residual is not None:
            self.calls.append(layer.weight.rows)
        return super().linear(x, layer, activation, residual)

    def experts(self, x: Any, routes: Any, experts: Experts, residual: Any = None) -> Any:
        for layers in (experts.gate, experts.up, experts.down):
            self.stacks.append(tuple(layer.weight for layer in layers))
            if biases := tuple(layer.bias for layer in layers if layer.bias):
                self.stacks.append(biases)
            self.calls.append((layers[0].weight.rows, bool(biases)))
        return self._note(("experts", experts.activation, residual is None))

    def head_linears(self, x: Any, heads: Sequence[Weight], backward: bool = False) -> Any:
        self.head_stacks.append(tuple(heads))
        return self._note(("head linears", backward))


def embedding(views: Sequence[Architecture], table_rows: int) -> Piece:
    return _inspect(views, [lambda model, ops, x: model.forward(ops, None, range(0))], table_rows)


def layers(views: Sequence[Architecture], indices: range, table_rows: int) -> Piece:
    def layer(index: int) -> Forward:
        return lambda model, ops, x: model.apply_layers(ops, x, range(index, index + 1))

    return _inspect(views, [layer(index) for index in indices], table_rows)


def head(views: Sequence[Architecture], table_rows: int) -> Piece:
    none = range(views[0].shape.layers, views[0].shape.layers)
    return _inspect(views, [lambda model, ops, x: model.forward(ops, x, none)], table_rows)


def _inspect(views: Sequence[Architecture], steps: Sequence[Forward], table_rows: int) -> Piece:
    """`views` has the model as each device sees it. The vocabulary's tables get `table_rows`."""
    logs = [PieceLog() for _ in views]
    for model, log in zip(views, logs, strict=True):
        for step in steps:
            step(model, log, ())
    first = logs[0]

    routers = {router.logits.weight for router in first.routers}
    plain = []
    for slices in zip(*(log.weights for log in logs), strict=True):
        is_table = slices[0].name in views[0].table_names
        rows = table_rows if is_table else max(len(weight.rows) for weight in slices)
        alone = tuple((weight,) for weight in slices)
        plain.append(Parameter(alone, rows, is_router=slices[0] in routers))
    experts = map(_stack, zip(*(log.stacks for log in logs), strict=True))
    heads = [*map(_stack, zip(*(log.head_stacks for log in logs), strict=True))]
    used = [*plain, *experts, *heads]
    places = {parameter: place for place, parameter in enumerate(dict.fromkeys(used))}

    return Piece(
        steps=tuple(steps),
        parameters=tuple(places),
        merged=frozenset([*(one for one in plain if one.first in first.tables), *heads]),
        ropes=tuple(first.ropes),
        caches={layer: tuple(log.caches[layer] for log in logs) for layer in first.caches},
        column_ranges=tuple(zip(*(log.column_ranges for log in logs), strict=True)),
        top_k=max((router.top_k for router in first.routers), default=0),
        signature=(
            *(log.calls for log in logs),
            *((places[one], one.stack_shape, one.rows, one.inputs) for one in used),
        ),
    )


def _stack(slices: tuple[tuple[Weight, ...], ...]) -> Parameter:
    rows = max(len(weight.rows) for own in slices for weight in own)
    return Parameter(slices, rows, is_stack=True)
