"""exp, log and the noise, from plain float32 arithmetic.

A TPU's own exp and log are approximations that differ between generations of the chip.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samplepool.sampling import noise

_LN2_HIGH = 355 / 512  # It has so few bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROOT_HALF = np.float32(math.sqrt(0.5))
_LEAST_SCORE = -80.0
_SUBNORMALS = 2**23 - 1


def as_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)


def as_floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def key_of(values: Array) -> Array:
    """Integers in the order of the floats, with neighbours one apart.

    XLA takes subnormal numbers for zero and the host does not, so no key stands for one.
    """
    bits = as_bits(values)
    size = jnp.maximum((bits & 0x7FFFFFFF) - _SUBNORMALS, 0)
    return jnp.where(bits < 0, -size, size)


def float_of(keys: Array) -> Array:
    size = jnp.where(keys == 0, 0, jnp.abs(keys) + _SUBNORMALS)
    return as_floats(jnp.where(keys < 0, size | np.int32(-(2**31)), size))


def next_up(values: Array) -> Array:
    return float_of(key_of(values) + 1)


def exp(scores: Array) -> Array:
    """exp of scores of at most 0. Those below -80 are raised to it, which still has a mass of 0."""
    scores = jnp.where(scores > _LEAST_SCORE, scores, _LEAST_SCORE)
    power = jnp.floor(scores * math.log2(math.e) + 0.5)
    rest = scores - power * _LN2_HIGH - power * _LN2_LOW
    series = rest * (1 / math.factorial(7))
    for order in range(6, 0, -1):
        series = (series + 1 / math.factorial(order)) * rest
    return (series + 1) * as_floats((power.astype(jnp.int32) + 127) << 23)


def log(values: Array) -> Array:
    return _log(*_split(values))


def gumbel(bits: Array) -> Array:
    """`noise.gumbel` in float32."""
    uniform = noise.uniform32(bits)
    power, fraction = _split(noise.uniform32(~bits))
    small = uniform < 1 - _ROOT_HALF  # There, 1 - uniform would lose the bits that decide.
    exponential = -_log(jnp.where(small, 0, power), jnp.where(small, -uniform, fraction))
    power, fraction = _split(exponential)
    return -_log(power, fraction)


def _split(values: Array) -> tuple[Array, Array]:
    """As 2**power * (1 + fraction), with the fraction as near to 0 as can be."""
    bits = as_bits(values)
    power = (bits - _ROOT_HALF.view(np.int32)) >> 23
    return power.astype(jnp.float32), as_floats(bits - (power << 23)) - 1


def _log(power: Array, fraction: Array) -> Array:
    """log(2**power * (1 + fraction))"""
    ratio = fraction / (2 + fraction)  # log(1 + fraction) is 2 atanh(ratio).
    square = ratio * ratio
    series = square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return power * _LN2_HIGH + (fraction - ratio * (fraction - series) + power * _LN2_LOW)
