"""The noise of sampling/noise.py for Numba kernels."""

import math

import numpy as np

from samplepool.sampling.cpu.jit import inline, routine
from samplepool.sampling.cpu.simd import LANES, Vector, lane_numbers, splat, view, where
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
def least_bits(key: tuple[int, int], first_id: int) -> Vector:
    """Its least lane is at most the least `token_bits` of the 64 ids from a multiple of 64.

    It takes two thirds of the hash's work. The first steps only shuffle such a run of ids into
    another one, whose products are a constant apart. The last step changes only the low 16 bits.
    """
    word = (first_id ^ key[0]) & _WORD
    start = splat(np.uint32(((word ^ (word >> 16)) & ~63) * _FIRST_MULTIPLIER))
    numbers = view(lane_numbers(), np.uint32)
    least = splat(np.uint32(_WORD))
    for offset in range(0, 64, LANES):
        words = start + (numbers + offset) * _FIRST_MULTIPLIER
        words = (words ^ (words >> 15)) * _SECOND_MULTIPLIER
        words = (words ^ (words >> 16)) + key[1]
        words = (words ^ (words >> 16)) * _FIRST_MULTIPLIER
        words = (words ^ (words >> 15)) * _SECOND_MULTIPLIER
        least = where(words < least, words, least)
    return least & 0xFFFF0000


@inline
def gumbel(bits: int) -> float:
    return -math.log(-math.log1p(-(bits + 0.5) * 2.0**-32))
