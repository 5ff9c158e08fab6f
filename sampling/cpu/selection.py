"""Radix selection: the logit at which a running total is reached, with no sort.

A token's rank key is its logit's 32 bits, flipped so that they fall as the logit rises. Each pass
over the row settles one digit of the key. Shards do not exchange their histograms: they search the
sum of them together, a few totals at a time, in a number of exchanges that never varies.
"""

import numpy as np

from samplepool.sampling.cpu.protocols import SliceRows
from samplepool.sampling.primitives import Array, Collective, Peak

_DIGIT_BITS = (12, 10, 10)
# Into how many parts each round of the search cuts the bins. A single shard sends nothing.
_FAN_OUT = 4
_FAN_OUT_ALONE = 64


def select(
    rows: SliceRows,
    shards: Collective,
    peak: Peak,
    floor: Array,
    target: Array,
    by_mass: bool,
    centers: Array | None = None,
) -> tuple[Array, Array]:
    """The logit at which the running count or mass reaches `target`.

    Also returns how much of the target is left for the tokens that have exactly that logit. Where
    the tokens of at least `floor` fall short of the target, the logit is NaN. With `centers`,
    the tokens' closeness takes the place of their logit. `SliceRows.histogram` defines it.
    """
    prefix = np.zeros(len(target), np.uint32)
    known = 0
    least = floor
    for bits in _DIGIT_BITS:
        totals = rows.histogram(peak, np.fmax(floor, least), prefix, known, bits, by_mass, centers)
        digit, before = _first_reaching(shards, totals.astype(target.dtype, copy=False), target)
        prefix = prefix << bits | digit.astype(np.uint32)
        known += bits
        target = target - before
        # The largest key with this prefix, turned back into the least logit that is left.
        unknown = 32 - known
        last_key = (prefix << unknown) | ((1 << unknown) - 1)
        least = np.where(last_key >> 31 == 1, last_key, last_key ^ 0x7FFFFFFF).view(np.float32)
    return least, target


def _first_reaching(shards: Collective, totals: Array, target: Array) -> tuple[Array, Array]:
    """The first bin whose total over all shards reaches `target`, and the total before it."""
    first = np.zeros(len(target), np.int64)
    before = np.zeros_like(target)
    width = totals.shape[1]
    rows = np.arange(len(target))[:, None]
    while width > 1:
        parts = min(_FAN_OUT if shards.size > 1 else _FAN_OUT_ALONE, width)
        width //= parts
        ends = first[:, None] + np.arange(width - 1, (parts - 1) * width, width)
        probed = shards.all_gather(totals[rows, ends]).sum(0)
        short = probed < target[:, None]
        first = first + width * short.sum(1)
        before = np.maximum(before, np.where(short, probed, 0).max(1)).astype(target.dtype)
    return first, before
