"""Vector functions built from exactly rounded operations, so no maths library enters the bits."""

import math

import numpy as np

from samplepool.sampling.cpu.jit import inline
from samplepool.sampling.cpu.simd import Vector, fma, view, where

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
# Interpolates (2**x - 1) / x on [-0.5, 0.5], which puts 2**x within one float32 step.
_C1 = 0.6931472
_C2 = 0.2402265
_C3 = 0.05550357
_C4 = 0.009618083
_C5 = 0.0013390863
_C6 = 0.00015453163


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    """The larger value, or `b` where either is NaN."""
    return where(a > b, a, b)


@inline
def exp2(x: Vector) -> Vector:
    """2**x for x in [-125, 127]. It is exactly 1 at 0.

    A polynomial gives the power of the fraction, and the integer part goes into a float's exponent.
    """
    rounded = x + _ROUNDER
    part = x - (rounded - _ROUNDER)
    power = fma(fma(fma(fma(fma(part, _C6, _C5), part, _C4), part, _C3), part, _C2), part, _C1)
    return fma(power, part, 1.0) * view((view(rounded, np.int32) + 127) << 23, np.float32)


@inline
def ceil_div(dividend: int, divisor: int) -> int:
    """`samplepool._integers.ceil_div` for kernels."""
    return -(-dividend // divisor)
