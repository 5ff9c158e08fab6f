"""Find out what a forward pass does, with no device and no weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samplepool.workers.models.ops import Activation, AttentionLayer, Linear, Norm, Weight
from samplepool.workers.models.rope import Rope


class OpsLog:
    """Operations that compute nothing. They note their weights, and their other arguments."""

    def __init__(self) -> None:
        self.weights: list[Weight] = []
        self.tables: list[Weight] = []  # Those that are looked up.
        self.calls: list[object] = []
        self.layers: list[int] = []
        self.rope_used: Rope | None = None

    def _note(self, call: object, *weights: Weight | None) -> tuple[()]:
        self.calls.append((call, *(weight is None for weight in weights)))
        self.weights += filter(None, weights)
        return ()

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Any:
        self.tables += filter(None, (tokens, positions))
        return self._note("embed", tokens, positions)

    def norm(self, x: Any, norm: Norm) -> Any:
        return self._note(("norm", norm.epsilon), norm.weight, norm.bias)

    def linear(
        self, x: Any, layer: Linear, activation: Activation | None = None, residual: Any = None
    ) -> Any:
        return self._note(("linear", activation, residual is None), layer.weight, layer.bias)

    def linears(self, x: Any, layers: Sequence[Linear]) -> Sequence[Any]:
        return [self.linear(x, layer) for layer in layers]

    def gated_linear(self, x: Any, gate: Linear, up: Linear, activation: Activation) -> Any:
        return self._note(("gated", activation), gate.weight, gate.bias, up.weight, up.bias)

    def rope(self, x: Any, rope: Rope) -> Any:
        self.rope_used = rope
        return self._note(rope)

    def attention(self, queries: Any, keys: Any, values: Any, attention: AttentionLayer) -> Any:
        self.layers.append(attention.layer)
        return self._note(replace(attention, layer=0))

    def gather(self, x: Any, columns: range, width: int) -> Any:
        return self._note(("gather", width))

    def sampled(self, x: Any) -> Any:
        return self._note("sampled")
