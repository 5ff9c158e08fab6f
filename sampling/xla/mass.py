"""Exact sums of weights in 32-bit integers, so that no split of the vocabulary changes a sum.

A mass is [5, rows]: the digits, in base 2**10 and lowest first, of a count of 2**-40.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

_BITS, _DIGITS = 10, 5
_BASE = 1 << _BITS
_LIMB = 2.0**20
_WORTH = (2.0 ** (_BITS * np.arange(_DIGITS) - 40)).astype(np.float32)[:, None]


def total(weights: Array) -> Array:
    """Of [rows, blocks, 128] weights in [0, 1]. A block's sum of 20-bit limbs cannot overflow."""
    scaled = weights * _LIMB
    whole = jnp.floor(scaled)
    high = whole.astype(jnp.int32).sum(2)
    low = ((scaled - whole) * _LIMB).astype(jnp.int32).sum(2)
    high += low >> 2 * _BITS
    digits = [limb >> shift & _BASE - 1 for limb in (low, high) for shift in (0, _BITS)]
    return jnp.stack([*digits, high >> 2 * _BITS]).sum(2)


def reaches(mass: Array, target: Array) -> Array:
    return _carried(mass - target)[-1] >= 0


def as_float(mass: Array) -> Array:
    value = jnp.zeros(mass.shape[1], jnp.float32)
    for digit, worth in zip(_carried(mass), _WORTH, strict=True):
        value += digit.astype(jnp.float32) * worth
    return value


def share_of(mass: Array, share: Array, rest: Array) -> Array:
    """It is never 0. `rest` is 1 - `share`, and the smaller of them is the more precise."""
    counts = jnp.floor(as_float(mass) * jnp.minimum(share, rest) / _WORTH)
    above = jnp.concatenate([counts[1:], jnp.zeros_like(counts[:1])])
    part = (counts - above * _BASE).astype(jnp.int32)
    least = (jnp.arange(_DIGITS) == 0)[:, None] & (counts[0] == 0)
    return jnp.where(share <= rest, part + least, mass - part)


def _carried(mass: Array) -> list[Array]:
    """Every digit but the last within its base."""
    digits = [mass[0]]
    for place in range(1, _DIGITS):
        digits[-1:] = digits[-1] & _BASE - 1, mass[place] + (digits[-1] >> _BITS)
    return digits
