"""Radix selection: the logit at which a running total is reached, with no sort.

A token's rank key is its logit's 32 bits, flipped so that they fall as the logit rises. Each pass
over the row settles one digit of the key. Shards do not exchange their histograms: they search the
sum of them together, a few totals at a time, in a number of exchanges that never varies.
"""

from types import ModuleType

from samplepool.sampling.primitives import Array, Collective, Peak, Rows

_DIGIT_BITS = (12, 10, 10)
_FAN_OUT, _FAN_OUT_ALONE = 4, 64


def select(
    rows: Rows, shards: Collective, peak: Peak, floor: Array, target: Array, by_mass: bool
) -> tuple[Array, Array]:
    """The logit at which the count or mass reaches `target`, and how much its ties have to add.

    Where the tokens of at least `floor` fall short, the logit is NaN.
    """
    xp = rows.xp
    prefix, known, least = xp.zeros(len(target), xp.uint32), 0, floor
    for bits in _DIGIT_BITS:
        totals = rows.histogram(peak, xp.fmax(floor, least), prefix, known, bits, by_mass)
        digit, before = _first_reaching(xp, shards, totals.astype(target.dtype, copy=False), target)
        prefix, known = prefix << bits | digit.astype(xp.uint32), known + bits
        target = target - before
        last_key = prefix << (32 - known) | (1 << (32 - known)) - 1
        least = xp.where(last_key >> 31 == 1, last_key, last_key ^ 0x7FFFFFFF).view(xp.float32)
    return least, target


def _first_reaching(
    xp: ModuleType, shards: Collective, totals: Array, target: Array
) -> tuple[Array, Array]:
    """The first bin whose total over all shards reaches `target`, and the total before it."""
    first, before, width = xp.zeros(len(target), xp.int64), xp.zeros_like(target), totals.shape[1]
    rows = xp.arange(len(target))[:, None]
    while width > 1:
        parts = min(_FAN_OUT if shards.size > 1 else _FAN_OUT_ALONE, width)
        width //= parts
        ends = first[:, None] + xp.arange(width - 1, (parts - 1) * width, width)
        probed = shards.all_gather(totals[rows, ends]).sum(0)
        short = probed < target[:, None]
        first = first + width * short.sum(1)
        before = xp.maximum(before, (probed * short).max(1)).astype(target.dtype)
    return first, before
