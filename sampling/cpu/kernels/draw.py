"""The draw: the token whose score plus Gumbel noise is largest."""

import numpy as np

from samplepool.sampling.cpu.jit import inline, kernel, routine
from samplepool.sampling.cpu.kernels.noise import gumbel, least_bits, stream_key, token_bits
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table, log2_scale, next_row
from samplepool.sampling.cpu.maths import LOG2_E
from samplepool.sampling.cpu.memory import load_first, pointer
from samplepool.sampling.cpu.simd import (
    LANES,
    Vector,
    convert,
    fma,
    lane,
    lane_numbers,
    lowest_bit,
    set_lanes,
    splat,
    view,
    where,
)

_MOST_NOISE = 23.0  # gumbel(0) is 22.87.
_SLACK = 0.01  # Far more than the rounding in the float32 bound.


@inline
def _noise_ceiling(bits: Vector) -> Vector:
    """At least gumbel(bits) in base 2.

    The noise is at most -log(uniform), and a float's bits, read as an integer, are a straight-line
    estimate of its logarithm that is never too high.
    """
    uniform = convert(view(bits >> 1, np.int32), np.float32)  # Scaled by 2**31.
    return fma(convert(view(uniform, np.int32), np.float32), -(2.0**-23), 127.0 + 31.0)


@routine
def _noise_of(key: tuple[int, int], token_id: np.int64) -> float:
    return gumbel(lane(token_bits(key, splat(np.int32(token_id))), 0))


@kernel
def draw(
    claimed: Table,
    addresses: Table,
    maxima: Table,
    width: int,
    first_id: int,
    settings: Table,
    positions: Table,
    peak_logits: Table,
    peak_ids: Table,
    least_logits: Table,
    last_ids: Table,
    active: Table,
    winners: Table,
) -> None:
    """Write each active row's best noisy score inside its cutoff, with its id and logit.

    The exact noise takes two logarithms in float64, so it is computed only for tokens that pass
    three cheaper bounds. First a block's largest logit must be within reach of the best score so
    far. Then the same must hold with the block's largest noise, which needs the hash but no logit.
    Last, each token's own logit and a bound on its own noise must reach that score.
    """
    while True:
        row = next_row(claimed, active)
        if row < 0:
            return
        logits = pointer(addresses[row], np.float32)
        setting = settings[row]
        peak = peak_logits[row]
        least = least_logits[row]
        last_id = last_ids[row]
        temperature = setting.temperature
        scale = log2_scale(setting.temperature)
        key = stream_key(setting.seed_low, setting.seed_high, setting.choice, positions[row])

        # The peak always survives, so it sets the first score to beat.
        best_id = np.int64(peak_ids[row])
        best_logit = peak
        best = _noise_of(key, best_id)
        to_beat = np.float32(best * LOG2_E - _SLACK)
        least_contender = max(least, peak + (best - _MOST_NOISE) * temperature)
        for block in range(maxima.shape[1]):
            if maxima[row, block] < least_contender:
                continue
            # Most blocks lose even with their largest logit and largest noise, and are never read.
            start = block * BLOCK
            block_id = first_id + start
            lowest = least_bits(key, block_id // BLOCK * BLOCK)
            if block_id % BLOCK:  # A slice may start anywhere.
                following = least_bits(key, block_id // BLOCK * BLOCK + BLOCK)
                lowest = where(following < lowest, following, lowest)
            ceiling = fma(splat(maxima[row, block] - peak), scale, _noise_ceiling(lowest))
            if not set_lanes(ceiling >= to_beat):
                continue
            candidates = 0  # A bit for each token of the block that could still win.
            for offset in range(0, BLOCK, LANES):
                at = start + offset
                values = load_first(logits + at, width - at, -np.inf)
                bits = token_bits(key, lane_numbers() + (first_id + at))
                ceiling = fma(values - peak, scale, _noise_ceiling(bits))
                candidates |= set_lanes((ceiling >= to_beat) & (values >= least)) << offset
            while candidates:
                at = start + lowest_bit(candidates)
                candidates &= candidates - 1
                logit = logits[at]
                token_id = first_id + at
                if logit == least and token_id > last_id:
                    continue
                score = (logit - peak) / temperature + _noise_of(key, token_id)
                if score > best or (score == best and token_id < best_id):
                    best = score
                    best_id = token_id
                    best_logit = logit
                    to_beat = np.float32(best * LOG2_E - _SLACK)
        winners[row, 0] = best
        winners[row, 1] = best_id
        winners[row, 2] = best_logit
