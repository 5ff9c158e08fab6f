"""Choose each token's experts, and run each expert over the tokens that chose it.

A pair is a token with one of its experts. Pairs are sorted by expert and cut into tiles of one
expert each. A loop runs over the step's tiles, so it reads only the experts in use.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from samplepool.workers.models.ops import ExpertRouter
from samplepool.workers.xla.split import padded
from samplepool.workers.xla.sums import in_order

_LEAST_TILE = 16
_MOST_TILE = 128


class XlaRoutes(NamedTuple):
    ids: Array  # [tokens, top_k] in rising order
    weights: Array  # [tokens, top_k]


def choose(
    logits: Array,
    router: ExpertRouter,
    *,
    gains: Array | None,
    choice_bias: Array | None,
    sums: Callable[[Array], Array],
) -> XlaRoutes:
    """See `ExpertRouter`. `sums` adds along the last axis, and keeps it."""
    if router.scoring == "softmax":
        # Not `max`: on the CPU, XLA gives a large reduction to a library, and with it the exp that
        # follows, which that library rounds differently.
        scores = jnp.exp(logits - lax.top_k(logits, 1)[0])
        merits = logits
    else:
        scores = jax.nn.sigmoid(logits)
        merits = scores if choice_bias is None else scores + choice_bias
    if router.groups > 1:
        merits = _within_best_groups(merits, router)
    ids = jnp.sort(lax.top_k(merits, router.top_k)[1])  # Among equals, top_k takes the lower id.
    weights = jnp.take_along_axis(scores, ids, 1, mode="clip")
    if router.renormalizes:
        weights /= in_order(weights)[:, None] + 1e-20  # Every sigmoid may be 0.
    elif router.scoring == "softmax":
        weights /= sums(scores)
    weights *= router.scale
    return XlaRoutes(ids, weights if gains is None else weights * gains.at[ids].get(mode="clip"))


def _within_best_groups(merits: Array, router: ExpertRouter) -> Array:
    groups = merits.reshape(len(merits), router.groups, -1)
    best_two = lax.top_k(groups, 2)[0]
    best = lax.top_k(best_two[..., 0] + best_two[..., 1], router.top_groups)[1]
    is_kept = (best[..., None] == jnp.arange(router.groups)).any(1)
    return jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(merits.shape)


def tile_size(pairs: int, experts: int, on_tpu: bool) -> int:
    """A TPU multiplies a full tile while it waits for the weights. A CPU pays for each row."""
    if on_tpu:
        return _MOST_TILE
    return min(max(1 << (pairs // experts).bit_length() >> 1, _LEAST_TILE), _MOST_TILE)


class ExpertTiles:
    """The pairs of a step's first `count` tokens. The others are padding, and take no expert."""

    def __init__(self, ids: Array, count: Array, experts: int, size: int) -> None:
        self._size = size
        self._shape = ids.shape
        is_real = jnp.arange(len(ids))[:, None] < count
        wanted = jnp.where(is_real, ids, experts).ravel()
        self._order = jnp.argsort(wanted, stable=True)
        self._experts = wanted[self._order]
        self._pairs = count * ids.shape[1]
        self._stops = (wanted <= jnp.arange(experts)[:, None]).sum(1)  # Each expert's pairs' end.

    def sorted(self, values: Array) -> Array:
        """From [tokens, top_k], or one value for each token, to one for each sorted pair."""
        values = jnp.broadcast_to(values.reshape(len(values), -1), self._shape)
        return padded(values.ravel()[self._order], len(self._order) + self._size)

    def map(self, function: Callable[..., Array], *operands: Array) -> Array:
        """Call `function` with each tile's expert and its rows of the operands, which are sorted.

        A tile always has `size` rows. Those past its expert's are overwritten by the next tile.
        """

        def run(start: Array) -> Array:
            rows = (lax.dynamic_slice_in_dim(one, start, self._size) for one in operands)
            return function(self._experts[start], *rows)

        def next_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, results = state
            stop = jnp.minimum(start + self._size, self._stops[self._experts[start]])
            return stop, lax.dynamic_update_slice_in_dim(results, run(start), start, 0)

        tile = jax.eval_shape(run, jnp.int32(0))
        empty = jnp.zeros((len(operands[0]), tile.shape[1]), tile.dtype)
        first = jnp.int32(0), empty
        results: Array = lax.while_loop(lambda state: state[0] < self._pairs, next_tile, first)[1]
        return results

    def token_sums(self, results: Array) -> Array:
        """Each token's sum of its pairs' results, in order of expert."""
        places = jnp.argsort(self._order).reshape(self._shape)
        return in_order(results.at[places].get(mode="clip"))
