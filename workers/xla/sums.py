"""A sum whose order does not follow the number of rows."""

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
