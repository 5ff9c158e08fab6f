"""Activations on vectors. They are made of exactly rounded operations, as maths.py is."""

import math

from samplepool.sampling.cpu.jit import inline
from samplepool.sampling.cpu.maths import LOG2_E, exp2
from samplepool.sampling.cpu.simd import Vector, fma, where
from samplepool.workers.cpu.kernels.instructions import GELU, GELU_TANH, SIGMOID

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# Abramowitz and Stegun's formula 7.1.26, which has erfc within 1.5e-7.
_P = 0.3275911 / math.sqrt(2)
_A1 = 0.254829592
_A2 = -0.284496736
_A3 = 1.421413741
_A4 = -1.453152027
_A5 = 1.061405429


@inline
def activate(x: Vector, activation: int) -> Vector:
    """Most are x times a sigmoid: of x for SiLU, and of a cubic in x for GELU's tanh form."""
    if activation == GELU:
        return _gelu(x)
    if activation == SIGMOID:
        return sigmoid(x)
    slope = x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE) if activation == GELU_TANH else x
    return x / (exp(slope, -1.0) + 1)


@inline
def clamped_swiglu(gate: Vector, up: Vector, alpha: float, limit: float) -> Vector:
    gate = where(gate > limit, limit, gate)
    return gate * sigmoid(gate * alpha) * (_clip(up, limit) + 1)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (exp(x, -1.0) + 1)


@inline
def tanh(x: Vector) -> Vector:
    return 1 - 2 / (exp(x, 2.0) + 1)


@inline
def exp(x: Vector, factor: float) -> Vector:
    """e ** (factor * x), held between 2 ** -60 and 2 ** 60."""
    return exp2(_clip(x * (factor * LOG2_E), 60.0))


@inline
def _clip(x: Vector, limit: float) -> Vector:
    return where(x > limit, limit, where(x < -limit, -limit, x))


@inline
def _gelu(x: Vector) -> Vector:
    t = 1 / fma(where(x < 0, 0 - x, x), _P, 1.0)
    tail = fma(fma(fma(fma(t, _A5, _A4), t, _A3), t, _A2), t, _A1) * t * exp(x * x, -0.5) * 0.5
    return x * where(x < 0, tail, 1 - tail)
