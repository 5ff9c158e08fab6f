"""The model's operations on one device of a mesh, as traced under `shard_map`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samplepool.workers.models.ops import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    DeltaLayer,
    ExpertRouter,
    Experts,
    Norm,
)
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight
from samplepool.workers.xla import attention as portable
from samplepool.workers.xla import pallas
from samplepool.workers.xla.batch import XlaBatch
from samplepool.workers.xla.cache import written
from samplepool.workers.xla.experts import ExpertTiles, XlaRoutes, choose, tile_size
from samplepool.workers.xla.lora import LowRanks, add_expert_low_rank, add_low_rank
from samplepool.workers.xla.pieces import Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS, own_columns, own_start, padded
from samplepool.workers.xla.sums import rounded, row_sums

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": jax.nn.gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "sigmoid": jax.nn.sigmoid,
}


class XlaOps:
    """Implements `models.ops.Ops` for one piece. `arrays` are this device's parts of its weights.

    Results are float32. They are rounded to the plan's dtype where they are multiplied, cached or
    exchanged. The graph sets the three attributes below, if its piece needs them.
    """

    batch: XlaBatch
    rope_tables: dict[Rope, Array]  # Each token's row of `Rope.table`.
    caches: dict[int, Array]  # by layer

    def __init__(
        self,
        plan: XlaPlan,
        piece: Piece,
        arrays: Sequence[Array],
        low_ranks: LowRanks | None = None,
    ) -> None:
        self._parameters = {parameter.first: parameter for parameter in piece.parameters}
        self._weights = dict(zip(self._parameters, arrays, strict=True))
        self._plan = plan
        self._steps = piece.steps
        self._column_ranges = iter(piece.column_ranges)
        self._low_ranks = low_ranks
        factors = low_ranks.factors if low_ranks else [None] * len(arrays)
        self._factors = dict(zip(self._parameters, factors, strict=True))
        self.routed: list[Array] = []  # The ids that each router has chosen.

    def run(self, x: Array | None, dtype: Any) -> Any:
        """Trace the piece. The embedding and each layer give their result in `dtype`."""
        for step in self._steps:
            x = step(self._plan.model, self, x).astype(dtype)
        return x

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Array:
        table = self._weights[tokens]
        own = self.batch.token_ids - own_start(self._parameters[tokens].row_ranges)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x: Array = lax.psum(rows, AXIS).astype(jnp.float32)
        if positions:
            x += self._weights[positions].at[self.batch.positions].get(mode="clip")
        return x.astype(self._plan.dtype)

    def norm(self, x: Array, norm: Norm) -> Array:
        groups = x.astype(jnp.float32).reshape(len(x), -1, norm.size)
        if norm.bias:
            groups -= self._means(groups)
        groups *= lax.rsqrt(self._means(jnp.square(groups)) + norm.epsilon)
        if norm.weight:
            groups *= self._weights[norm.weight]
        return self._biased(groups, norm.bias).reshape(x.shape)

    def linear(
        self,
        x: Array,
        layer: Linear,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        weight = self._weights[layer.weight]
        x = x.astype(weight.dtype)
        y = _product(x, weight)
        if self._low_ranks and (factors := self._factors[layer.weight]):
            y = add_low_rank(y, x, factors, self._low_ranks.tiles)
        y = self._biased(y[:, : self._parameters[layer.weight].rows], layer.bias)
        if activation:
            y = _ACTIVATIONS[activation](y)
        return self._plus_residual(y, residual, layer.weight)

    def linears(self, x: Array, layers: Sequence[Linear]) -> Sequence[Array]:
        return [self.linear(x, layer) for layer in layers]

    def gated_linear(self, x: Array, gate: Linear, up: Linear, activation: Activation) -> Array:
        return self.linear(x, gate, activation) * self.linear(x, up)

    def pointwise(
        self,
        x: Array,
        *,
        activation: Activation | None = None,
        times: Array | None = None,
        gains: Weight | None = None,
        scale: float = 1,
        plus: Array | None = None,
    ) -> Array:
        x = rounded(x)
        if activation:
            x = _ACTIVATIONS[activation](x)
        if times is not None:
            x *= times
        if gains:
            x *= self._weights[gains]
        if scale != 1:
            x *= scale
        return rounded(x) if plus is None else rounded(x) + rounded(plus)

    def softcap(self, x: Array, cap: float) -> Array:
        return cap * jnp.tanh(x.astype(jnp.float32) / cap)

    def rope(self, x: Array, rope: Rope) -> Array:
        cos = self.rope_tables[rope][:, :1]
        sin = self.rope_tables[rope][:, 1:]
        pairs = len(rope.frequencies)
        heads = x.reshape(len(x), -1, rope.head_dim)
        turning, passing = jnp.split(heads, [2 * pairs], -1)
        if rope.interleaved:
            first, second = jnp.unstack(turning.reshape(len(x), -1, pairs, 2), axis=-1)
        else:
            first, second = jnp.split(turning, 2, -1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        if rope.interleaved:
            rotated = [jnp.stack(rotated, -1).reshape(turning.shape)]
        return jnp.concatenate([*rotated, passing], -1).reshape(x.shape)

    def attention(
        self, queries: Array, keys: Array | None, values: Array | None, attention: AttentionLayer
    ) -> Array:
        plan = self._plan
        layout = plan.caches[attention.layer]
        value_dim = attention.value_dim or attention.head_dim

        def heads(x: Array, size: int = attention.head_dim) -> Array:
            return x.astype(plan.dtype).reshape(len(x), -1, size)

        is_pooled = plan.is_in_window_pool(attention.layer)
        batch = self.batch.in_window_pool() if is_pooled else self.batch
        cache = self.caches[attention.layer]
        if keys is not None and values is not None:
            cache = written(cache, batch.places, heads(keys), heads(values, value_dim))
            self.caches[attention.layer] = cache

        cells = layout.grid.to_cells(padded(heads(queries), 0, 0, layout.head_dim))
        if plan.on_tpu and pallas.can_attend(attention):
            if is_pooled and plan.window:
                batch = pallas.from_window(batch, cache, plan.window)
            mixed = pallas.attend(cells, cache, batch, attention)
        else:
            sinks = None
            if attention.sinks:
                sinks = layout.grid.to_cells(self._weights[attention.sinks][None])[0, :, :, 0]
            mixed = portable.attend(cells, cache, batch, attention, sinks)
        return layout.grid.to_heads(mixed[..., :value_dim]).reshape(len(queries), -1)

    def route(self, x: Array, router: ExpertRouter) -> Any:
        with jax.default_matmul_precision("highest"):  # Or a TPU would multiply as bfloat16.
            logits = self.linear(x, router.logits)
        routes = choose(
            logits,
            router,
            gains=self._weights[router.gains] if router.gains else None,
            choice_bias=self._weights[router.choice_bias] if router.choice_bias else None,
            sums=self._sums,
        )
        self.routed.append(routes.ids)
        return routes

    def experts(
        self, x: Array, routes: XlaRoutes, experts: Experts, residual: Array | None = None
    ) -> Array:
        dtype = self._plan.dtype
        x = x.astype(dtype)
        gate, up, down = experts.gate[0], experts.up[0], experts.down[0]  # They name the stacks.

        def inner_tile(expert: Array, tokens: Array, slots: Array) -> Array:
            rows = x.at[tokens].get(mode="clip")
            gates = self._expert_linear(rows, gate, expert, slots)
            ups = self._expert_linear(rows, up, expert, slots)
            return _gated(gates, ups, experts.activation).astype(dtype)

        def outer_tile(expert: Array, rows: Array, weights: Array, slots: Array) -> Array:
            return self._expert_linear(rows, down, expert, slots) * weights[:, None]

        size = tile_size(routes.ids.size, len(experts.gate), self._plan.on_tpu)
        count = self.batch.row_starts[self.batch.row_count[0]]
        tiles = ExpertTiles(routes.ids, count, len(experts.gate), size)
        slots = tiles.sorted(self._low_ranks.slots if self._low_ranks else jnp.zeros(len(x), int))
        inner = tiles.map(inner_tile, tiles.sorted(jnp.arange(len(x))), slots)
        inner = self.gather(inner, gate.weight.rows, down.weight.read_shape[1])
        outer = tiles.map(outer_tile, inner, tiles.sorted(routes.weights), slots)
        return self._plus_residual(tiles.token_sums(outer), residual, down.weight)

    def gather(self, x: Array, columns: range, width: int) -> Array:
        whole: Array = lax.all_gather(x.astype(self._plan.dtype), AXIS, axis=1, tiled=True)
        return whole[:, :width]

    def columns(self, x: Array, columns: range) -> Array:
        return own_columns(x, next(self._column_ranges))

    def sampled(self, x: Array) -> Array:
        """A graph of its own has picked them, so that the head's shape follows the rows alone."""
        return x

    def head_linears(self, x: Array, heads: Sequence[Weight], backward: bool = False) -> Array:
        stack = self._weights[heads[0]][:, : len(heads[0].rows)]
        if backward:
            stack = stack.swapaxes(1, 2)
        outputs = stack.shape[1]
        stack = padded(stack, 0, self._plan.padded_rows(outputs), 0)
        inputs = x.astype(stack.dtype).reshape(len(x), len(heads), -1).swapaxes(0, 1)
        # One head at a time, so that the products have one shape on every mesh.
        y: Array = lax.map(lambda pair: _product(*pair), (inputs, stack))
        return y[..., :outputs].swapaxes(0, 1).reshape(len(x), -1)

    def join_heads(self, first: Array, second: Array, heads: int) -> Array:
        parts = [x.astype(jnp.float32).reshape(len(x), heads, -1) for x in (first, second)]
        return jnp.concatenate(parts, -1).reshape(len(first), -1)

    def gated_delta(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        steps: Array,
        strengths: Array,
        layer: DeltaLayer,
    ) -> Array:
        raise NotImplementedError("the jax back end keeps no recurrent state")

    def _expert_linear(self, x: Array, stack: Linear, expert: Array, slots: Array) -> Array:
        y = _product(x, self._weights[stack.weight][expert])
        if factors := self._factors[stack.weight]:
            y = add_expert_low_rank(y, x, factors, expert, slots)
        y = y[:, : self._parameters[stack.weight].rows]
        return y + self._weights[stack.bias][expert] if stack.bias else y

    def _plus_residual(self, y: Array, residual: Array | None, weight: Weight) -> Array:
        if residual is None:
            return y
        return y + own_columns(residual, self._parameters[weight].row_ranges)

    def _sums(self, x: Array) -> Array:
        return x.sum(-1, keepdims=True) if self._plan.on_tpu else row_sums(x)

    def _means(self, x: Array) -> Array:
        return self._sums(x) / x.shape[-1]

    def _biased(self, x: Array, bias: Weight | None) -> Array:
        return x + self._weights[bias] if bias else x


def _product(x: Array, weight: Array) -> Array:
    return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32)


def _gated(gate: Array, up: Array, activation: Activation | ClampedSwiglu) -> Array:
    if not isinstance(activation, ClampedSwiglu):
        return _ACTIVATIONS[activation](gate) * up
    gate = jnp.minimum(gate, activation.limit)
    up = jnp.clip(up, -activation.limit, activation.limit)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + 1)
