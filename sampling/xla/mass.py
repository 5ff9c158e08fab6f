"""Exact sums of weights in 32-bit integers, so that no split of the vocabulary changes a sum.

A mass is [5, rows]: the digits, in base 2**10 and lowest first, of a count of 2**-40.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

_BITS = 10
_DIGITS = 5
_BASE = 1 << _BITS
_LIMB = 2.0**20
_WORTH = (2.0 ** (_BITS * np.arange(_DIGITS) - 40)).astype(np.float32)[:, None]


def total(weights: Array) -> Array:
    """The mass of [rows, blocks, 128] weights in [0, 1].

    Each weight becomes two 20-bit limbs, whose sums over one block cannot overflow an int32.
    """
    scaled = weights * _LIMB
    whole = jnp.floor(scaled)
    high = whole.astype(jnp.int32).sum(2)
    low = ((scaled - whole) * _LIMB).astype(jnp.int32).sum(2)
    high += low >> (2 * _BITS)
    digits = [(limb >> shift) & (_BASE - 1) for limb in (low, high) for shift in (0, _BITS)]
    return jnp.stack([*digits, high >> (2 * _BITS)]).sum(2)


def reaches(mass: Array, target: Array) -> Array:
    return _carried(mass - target)[-1] >= 0


def as_float(mass: Array) -> Array:
    value = jnp.zeros(mass.shape[1], jnp.float32)
    for digit, worth in zip(_carried(mass), _WORTH, strict=True):
        value += digit.astype(jnp.float32) * worth
    return value


def share_of(mass: Array, share: Array, rest: Array) -> Array:
    """`share` of a mass, and never 0.

    `rest` is 1 - `share`. The smaller of the two is more precise as a float32, so that one is used.
    """
    counts = jnp.floor(as_float(mass) * jnp.minimum(share, rest) / _WORTH)
    above = jnp.concatenate([counts[1:], jnp.zeros_like(counts[:1])])
    part = (counts - above * _BASE).astype(jnp.int32)
    least = (jnp.arange(_DIGITS) == 0)[:, None] & (counts[0] == 0)
    return jnp.where(share <= rest, part + least, mass - part)


def _carried(mass: Array) -> list[Array]:
    """The digits after carrying, so that all but the last are below the base."""
    digits = [mass[0]]
    for place in range(1, _DIGITS):
        uncarried = digits[-1]
        digits[-1] = uncarried & (_BASE - 1)
        digits.append(mass[place] + (uncarried >> _BITS))
    return digits
