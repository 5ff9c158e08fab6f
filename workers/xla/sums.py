"""Sums whose order does not follow the number of rows."""

import jax.numpy as jnp
from jax import Array

_COLUMNS = 16  # XLA would turn a product with one column back into a reduction.


def row_sums(x: Array) -> Array:
    """Over the last axis, which is kept.

    On the CPU, XLA gives large reductions to a library and small ones to its own loops, which add
    in another order. Matrix products all go to the library.
    """
    ones = jnp.ones((_COLUMNS, x.shape[-1]), x.dtype)
    return jnp.einsum("...k,nk->...n", x, ones)[..., :1]


def in_order(x: Array) -> Array:
    """Over a short second axis, one term after another."""
    total = x[:, 0]
    for index in range(1, x.shape[1]):
        total += x[:, index]
    return total


def rounded(x: Array) -> Array:
    """x in float32, which the compiler cannot fuse into a later sum or product.

    On the CPU, XLA rounds a product and a sum only once if they land in one loop. That follows the
    mesh, since a gather over one device is no operation. `optimization_barrier` does not stop it.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x.astype(jnp.float32))
