"""Find out what a forward pass does, with no device and no weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samplepool.workers.models.ops import (
    Activation,
    AttentionLayer,
    DeltaLayer,
    ExpertRouter,
    Experts,
    Norm,
)
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight


class OpsLog:
    """Operations that compute nothing. They note their weights, and their other arguments."""

    def __init__(self) -> None:
        self.weights: list[Weight] = []
        self.tables: list[Weight] = []  # Those that are looked up.
        self.calls: list[object] = []  # They are equal for layers that differ only in weights.
        self.caches: dict[int, AttentionLayer] = {}  # By layer: each KV cache that is used.
        self.states: list[DeltaLayer] = []
        self.routers: list[ExpertRouter] = []
        self.ropes: list[Rope] = []
        self.column_ranges: list[range] = []

    def _note(self, call: object, *weights: Weight | None) -> tuple[()]:
        self.calls.append((call, *(weight is None for weight in weights)))
        self.weights += filter(None, weights)
        return ()

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Any:
        self.tables += filter(None, (tokens, positions))
        return self._note("embed", tokens, positions)

    def norm(self, x: Any, norm: Norm) -> Any:
        return self._note(("norm", norm.size, norm.epsilon), norm.weight, norm.bias)

    def linear(
        self, x: Any, layer: Linear, activation: Activation | None = None, residual: Any = None
    ) -> Any:
        return self._note(("linear", activation, residual is None), layer.weight, layer.bias)

    def linears(self, x: Any, layers: Sequence[Linear]) -> Sequence[Any]:
        return [self.linear(x, layer) for layer in layers]

    def gated_linear(self, x: Any, gate: Linear, up: Linear, activation: Activation) -> Any:
        return self._note(("gated", activation), gate.weight, gate.bias, up.weight, up.bias)

    def pointwise(
        self,
        x: Any,
        *,
        activation: Activation | None = None,
        times: Any = None,
        gains: Weight | None = None,
        scale: float = 1,
        plus: Any = None,
    ) -> Any:
        return self._note(("pointwise", activation, times is None, scale, plus is None), gains)

    def softcap(self, x: Any, cap: float) -> Any:
        return self._note(("softcap", cap))

    def rope(self, x: Any, rope: Rope) -> Any:
        if rope not in self.ropes:
            self.ropes.append(rope)
        return self._note(rope)

    def attention(self, queries: Any, keys: Any, values: Any, attention: AttentionLayer) -> Any:
        self.caches.setdefault(attention.layer, attention)
        cache = list(self.caches).index(attention.layer)
        call = replace(attention, layer=cache, sinks=None), keys is None
        return self._note(call, attention.sinks)

    def route(self, x: Any, router: ExpertRouter) -> Any:
        self.routers.append(router)
        choice = router.top_k, router.scoring, router.groups, router.top_groups
        call = "route", *choice, router.renormalizes, router.scale
        logits = router.logits
        return self._note(call, logits.weight, logits.bias, router.gains, router.choice_bias)

    def experts(self, x: Any, routes: Any, experts: Experts, residual: Any = None) -> Any:
        layers = *experts.gate, *experts.up, *experts.down
        weights = (weight for layer in layers for weight in (layer.weight, layer.bias))
        return self._note(("experts", experts.activation, residual is None), *weights)

    def gather(self, x: Any, columns: range, width: int) -> Any:
        return self._note(("gather", width))

    def columns(self, x: Any, columns: range) -> Any:
        self.column_ranges.append(columns)
        return self._note(("columns", columns))

    def sampled(self, x: Any) -> Any:
        return self._note("sampled")

    def head_linears(self, x: Any, heads: Sequence[Weight], backward: bool = False) -> Any:
        return self._note(("head linears", backward), *heads)

    def join_heads(self, first: Any, second: Any, heads: int) -> Any:
        return self._note(("join heads", heads))

    def gated_delta(
        self, queries: Any, keys: Any, values: Any, steps: Any, strengths: Any, layer: DeltaLayer
    ) -> Any:
        self.states.append(layer)
        call = "gated delta", layer.key_dim, layer.value_dim, layer.key_head_of
        return self._note(call, *layer.convolutions, layer.log_rates, layer.step_bias)
