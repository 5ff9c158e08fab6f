"""Radix selection: an exact cutoff in a fixed number of exchanges, and with no sort.

A token's rank key has seven bytes, and the better token has the smaller key. Four bytes come from
its logit's bits, flipped so that they fall as the logit rises; three are its id.
"""

from samplepool.sampling.primitives import (
    ANY_ID,
    DIGIT_BITS,
    ID_DIGITS,
    VALUE_DIGITS,
    Array,
    Collective,
    Cutoff,
    Peak,
    Primitives,
)


def select(
    device: Primitives,
    shards: Collective,
    peak: Peak,
    floor: Array,
    target: Array,
    active: Array,
    by_mass: bool,
) -> Cutoff:
    """The shortest prefix whose mass reaches `target`; or by count, with all ties kept."""
    xp = device.xp
    digits = xp.zeros((len(target), 0), xp.uint32)
    for _ in range(VALUE_DIGITS + ID_DIGITS if by_mass else VALUE_DIGITS):
        bins = shards.all_gather(device.histogram(peak, floor, digits, active, by_mass)).sum(0)
        passed = bins.cumsum(1) < target[:, None]
        target = target - (bins * passed).sum(1)
        digits = xp.concatenate([digits, passed.sum(1).astype(xp.uint32)[:, None]], 1)

    key = _join(digits[:, :VALUE_DIGITS])
    logit = xp.where(key >> 31 == 1, key, key ^ 0x7FFFFFFF).view(xp.float32)
    last_id = _join(digits[:, VALUE_DIGITS:]) if by_mass else xp.full(len(key), ANY_ID)
    return Cutoff(logit, last_id.astype(xp.int32))


def _join(digits: Array) -> Array:
    word = digits[:, 0]
    for index in range(1, digits.shape[1]):
        word = (word << DIGIT_BITS) | digits[:, index]
    return word
