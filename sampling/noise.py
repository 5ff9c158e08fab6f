"""The noise behind every draw: a pure function of seed, choice, position and token id.

This is a stored format, version 1. Users keep seeds, so its bits never change. It uses only
operators on 32-bit integers, and so runs as it stands on NumPy and JAX arrays.
"""

import secrets
from typing import Any

import numpy as np

Words = Any  # An array of uint32, NumPy's or JAX's.

NOISE_VERSION = 1
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
LARGEST_FLOAT32_BELOW_ONE = 1 - 2**-24

# Seeds that we hand out stay exact in JSON readers that hold numbers as doubles.
ASSIGNED_SEED_BITS = 53


def random_seed() -> int:
    return secrets.randbits(ASSIGNED_SEED_BITS)


def stream_key(
    seed_low: Words, seed_high: Words, choice: Words, position: Words
) -> tuple[Words, Words]:
    """Two words for one draw: Threefry-2x32-20 of (choice, position), keyed by the seed."""
    keys = (seed_low, seed_high, seed_low ^ seed_high ^ np.uint32(KEY_PARITY))
    left = choice + keys[0]
    right = position + keys[1]
    for group in range(1, 6):
        for rotation in ROTATIONS[:4] if group % 2 else ROTATIONS[4:]:
            left = left + right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left = left + keys[group % 3]
        right = right + keys[(group + 1) % 3] + np.uint32(group)
    return left, right


def _mix(word: Words) -> Words:
    word = (word ^ (word >> 16)) * np.uint32(MULTIPLIERS[0])
    word = (word ^ (word >> 15)) * np.uint32(MULTIPLIERS[1])
    return word ^ (word >> 16)


def token_bits(key: tuple[Words, Words], token_ids: Words) -> Words:
    """32 random bits for each token. The smaller they are as a number, the larger its noise."""
    return _mix(_mix(token_ids ^ key[0]) + key[1])


def uniform32(bits: Words) -> Any:
    """The bits as float32 strictly inside (0, 1), for devices without float64."""
    return ((bits.astype(np.float32) + 0.5) * 2.0**-32).clip(max=LARGEST_FLOAT32_BELOW_ONE)


def gumbel(bits: Words) -> Any:
    """Gumbel noise in float64.

    The largest noise comes from uniforms near 0 and not near 1, so that floats resolve all 32 bits
    of the tokens that are likely to win.
    """
    return -np.log(-np.log1p(-(bits + 0.5) * 2.0**-32))
