"""The noise of sampling/noise.py for Numba kernels."""

import math

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.simd import Vector, view
from samplepool.sampling.noise import KEY_PARITY, MULTIPLIERS, ROTATIONS

_WORD = 2**32 - 1
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = MULTIPLIERS


@routine
def stream_key(seed_low: int, seed_high: int, choice: int, position: int) -> tuple[int, int]:
    first = np.int64(seed_low)
    second = np.int64(seed_high)
    third = first ^ second ^ KEY_PARITY
    left = (first + choice) & _WORD
    right = (second + position) & _WORD
    for group in range(5):
        for index in range(4):
            rotation = ROTATIONS[group % 2 * 4 + index]
            left = (left + right) & _WORD
            right = ((right << rotation | right >> (32 - rotation)) & _WORD) ^ left
        first, second, third = second, third, first
        left = (left + first) & _WORD
        right = (right + second + group + 1) & _WORD
    return int(left), int(right)


@inline
def _mix(words: Vector) -> Vector:
    words = (words ^ (words >> 16)) * _FIRST_MULTIPLIER
    words = (words ^ (words >> 15)) * _SECOND_MULTIPLIER
    return words ^ (words >> 16)


@inline
def token_bits(key: tuple[int, int], token_ids: Vector) -> Vector:
    return _mix(_mix(view(token_ids, np.uint32) ^ key[0]) + key[1])


@inline
def gumbel(bits: int) -> float:
    return -math.log(-math.log1p(-(bits + 0.5) * 2.0**-32))
