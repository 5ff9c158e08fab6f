"""The adapters' low-rank part of a linear layer, in loops over the tokens and the ranks in use.

Ranks are taken RANK_STEP at a time, so no product's shape follows `max_lora_rank`.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

RANK_STEP = 16
_TILE = 128  # The most tokens in one product.


class XlaFactors(NamedTuple):
    """One matrix's factors on one device, as arrays or as their shapes. Slot 1 comes first.

    For a stack of experts, `down` and `up` have an axis of experts after that of slots.
    """

    down: Any  # [slots, steps, RANK_STEP, inputs]
    up: Any  # [slots, steps, RANK_STEP, outputs]
    steps: Any  # [slots] how many each has in use


class LowRanks(NamedTuple):
    """What a graph needs for a step with adapters."""

    tiles: Any  # From `list_tiles`.
    slots: Any  # [tokens] It is None for a piece with no experts.
    factors: list[XlaFactors | None]  # For each of the piece's parameters. See `XlaPlan.factors`.


def list_tiles(slots: NDArray[np.int32]) -> NDArray[np.int32]:
    """A line with the number of tiles, and then (first token, stop, slot) for each.

    A tile is a run of tokens with one adapter. There are 1 + len(slots) lines, with the padding.
    """
    edges = [*np.flatnonzero(np.diff(slots, prepend=-1)), len(slots)]
    tiles = [
        (start, min(start + _TILE, stop), slots[first])
        for first, stop in pairwise(edges)
        if slots[first]
        for start in range(first, stop, _TILE)
    ]
    lines = np.zeros((1 + len(slots), 3), np.int32)
    lines[: 1 + len(tiles)] = [(len(tiles), 0, 0), *tiles]
    return lines


def add_low_rank(y: Array, x: Array, factors: XlaFactors, tiles: Array) -> Array:
    """y + up @ (down @ x) for the tokens in the tiles. The others keep their values."""
    size = min(len(x), _TILE)

    def add_tile(line: Array, y: Array) -> Array:
        start, stop, slot = tiles[line]
        first = jnp.minimum(start, len(x) - size)
        inputs = lax.dynamic_slice_in_dim(x, first, size)
        old = lax.dynamic_slice_in_dim(y, first, size)
        new = _add_ranks(old, inputs, factors, (slot - 1,))
        token = first + jnp.arange(size)[:, None]
        new = jnp.where((token >= start) & (token < stop), new, old)
        return lax.dynamic_update_slice_in_dim(y, new, first, 0)

    is_used = factors.steps.any()  # Most adapters leave some layers alone.
    result: Array = lax.fori_loop(1, 1 + tiles[0, 0] * is_used, add_tile, y)
    return result


def add_expert_low_rank(
    y: Array, x: Array, factors: XlaFactors, expert: Array, slots: Array
) -> Array:
    """The same for one tile of an expert's tokens, whose adapters are in `slots`."""
    none = len(factors.steps) + 1

    def after(slot: Array | int) -> Array:
        return jnp.where(slots > slot, slots, none).min()

    def add_slot(state: tuple[Array, Array]) -> tuple[Array, Array]:
        slot, y = state
        new = _add_ranks(y, x, factors, (slot - 1, expert))
        return after(slot), jnp.where(slots[:, None] == slot, new, y)

    return lax.while_loop(lambda state: state[0] < none, add_slot, (after(0), y))[1]


def _add_ranks(y: Array, x: Array, factors: XlaFactors, index: tuple[Array, ...]) -> Array:
    def add_step(step: Array, total: Array) -> Array:
        down = factors.down[(*index, step)]
        up = factors.up[(*index, step)]
        low = jnp.einsum("ti,ri->tr", x, down, preferred_element_type=jnp.float32)
        return total + jnp.dot(low.astype(up.dtype), up, preferred_element_type=jnp.float32)

    result: Array = lax.fori_loop(0, factors.steps[index[0]], add_step, y)
    return result
