"""The model's operations on one device of a mesh, as traced under `shard_map`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from samplepool.workers.models.ops import Activation, AttentionLayer, Norm
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight
from samplepool.workers.xla import attention as portable
from samplepool.workers.xla import pallas
from samplepool.workers.xla.batch import XlaBatch
from samplepool.workers.xla.lora import LowRanks, add_low_rank
from samplepool.workers.xla.pieces import Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS
from samplepool.workers.xla.sums import row_sums

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


class XlaOps:
    """Implements `models.ops.Ops` for one piece. `arrays` are this device's parts of its weights.

    Results are float32. They are rounded to the plan's dtype where they are multiplied, cached or
    exchanged. The graph sets the three attributes below, if its piece needs them.
    """

    batch: XlaBatch
    rope_table: Array  # [tokens, 2, head_dim / 2], from `Rope.table`
    caches: dict[int, Array]  # by layer

    def __init__(
        self,
        plan: XlaPlan,
        piece: Piece,
        arrays: Sequence[Array],
        low_ranks: LowRanks | None = None,
    ) -> None:
        # The architecture is traced as the first device sees it.
        self._rows = {parameter.slices[0]: parameter.rows for parameter in piece.parameters}
        first_slices = [parameter.slices[0] for parameter in piece.parameters]
        self._weights = dict(zip(first_slices, arrays, strict=True))
        self._plan = plan
        self._low_ranks = low_ranks
        self._factors = dict(zip(first_slices, low_ranks.factors, strict=True)) if low_ranks else {}

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Array:
        table = self._weights[tokens]
        own = self.batch.token_ids - lax.axis_index(AXIS) * len(table)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x: Array = lax.psum(rows, AXIS).astype(jnp.float32)
        if positions:
            x += self._weights[positions].at[self.batch.positions].get(mode="clip")
        return x.astype(self._plan.dtype)

    def norm(self, x: Array, norm: Norm) -> Array:
        groups = x.astype(jnp.float32).reshape(len(x), -1, norm.weight.shape[0])
        if norm.bias:
            groups -= self._means(groups)
        groups *= lax.rsqrt(self._means(jnp.square(groups)) + norm.epsilon)
        return self._biased(groups * self._weights[norm.weight], norm.bias).reshape(x.shape)

    def linear(
        self,
        x: Array,
        layer: Linear,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        weight = self._weights[layer.weight]
        own = self._rows[layer.weight]
        x = x.astype(weight.dtype)
        y = jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32)
        if self._low_ranks and (factors := self._factors[layer.weight]):
            y = add_low_rank(y, x, factors, self._low_ranks.tiles)
        y = self._biased(y[:, :own], layer.bias)
        if activation:
            y = _ACTIVATIONS[activation](y)
        if residual is None:
            return y
        residual = _padded(residual, len(x), own * lax.axis_size(AXIS))
        return y + lax.dynamic_slice_in_dim(residual, lax.axis_index(AXIS) * own, own, 1)

    def linears(self, x: Array, layers: Sequence[Linear]) -> Sequence[Array]:
        return [self.linear(x, layer) for layer in layers]

    def gated_linear(self, x: Array, gate: Linear, up: Linear, activation: Activation) -> Array:
        return self.linear(x, gate, activation) * self.linear(x, up)

    def rope(self, x: Array, rope: Rope) -> Array:
        cos = self.rope_table[:, :1]
        sin = self.rope_table[:, 1:]
        first, second = jnp.split(x.reshape(len(x), -1, 2 * len(rope.frequencies)), 2, -1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, -1).reshape(x.shape)

    def attention(
        self, queries: Array, keys: Array, values: Array, attention: AttentionLayer
    ) -> Array:
        plan = self._plan
        grid = self._plan.grid
        tokens = len(queries)
        queries, keys, values = (
            operand.astype(plan.dtype).reshape(tokens, -1, attention.head_dim)
            for operand in (queries, keys, values)
        )
        cache = _written(self.caches[attention.layer], self.batch.places, keys, values)
        self.caches[attention.layer] = cache

        cells = _padded(_reordered(queries, grid.head_of_cell), 0, 0, cache.shape[-1])
        cells = cells.reshape(tokens, grid.kv_heads, grid.group, -1)
        attend = pallas.attend if plan.on_tpu else portable.attend
        mixed = attend(cells, cache, self.batch, attention)[..., : attention.head_dim]
        heads = _reordered(mixed.reshape(tokens, -1, attention.head_dim), grid.cell_of_head)
        return heads.reshape(tokens, -1)

    def gather(self, x: Array, columns: range, width: int) -> Array:
        whole: Array = lax.all_gather(x.astype(self._plan.dtype), AXIS, axis=1, tiled=True)
        return whole[:, :width]

    def sampled(self, x: Array) -> Array:
        """A graph of its own has picked them, so that the head's shape follows the rows alone."""
        return x

    def _means(self, x: Array) -> Array:
        return x.mean(-1, keepdims=True) if self._plan.on_tpu else row_sums(x) / x.shape[-1]

    def _biased(self, x: Array, bias: Weight | None) -> Array:
        return x + self._weights[bias] if bias else x


def _written(cache: Array, places: Array, keys: Array, values: Array) -> Array:
    """The cache with these keys and values written at `places`."""
    # A masked value still gets a weight of zero, which would pass on its NaN to earlier tokens
    # and to the block's next owner. So the key carries the NaN instead.
    finite = jnp.isfinite(values).all(-1, keepdims=True)
    pairs = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], 2)
    entry = cache.shape[2:]
    entries = _padded(pairs.reshape(len(keys), -1, keys.shape[2]), 0, *entry)
    entries = lax.bitcast_convert_type(entries, cache.dtype)
    return cache.reshape(-1, *entry).at[places].set(entries, mode="drop").reshape(cache.shape)


def _padded(x: Array, *shape: int) -> Array:
    """With zeros at the end of each axis that is shorter than `shape` says."""
    return jnp.pad(x, [(0, max(want - has, 0)) for want, has in zip(shape, x.shape, strict=True)])


def _reordered(heads: Array, order: NDArray[np.int32]) -> Array:
    """`heads` is [tokens, heads, head_dim], and `order` has a row for each device."""
    if order.shape[1] == heads.shape[1] and (order == np.arange(heads.shape[1])).all():
        return heads
    return jnp.take(heads, jnp.asarray(order)[lax.axis_index(AXIS)], axis=1, mode="clip")
