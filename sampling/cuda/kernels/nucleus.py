"""Whether one token lies inside the nucleus: it does if too little mass ranks above it."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda.kernels.keys import float_of, key_of, log2_scale, mass_of, share_of
from samplepool.sampling.cuda.kernels.rows import (
    LogitsView,
    ProgramRows,
    any_of,
    get,
    list_tiles,
    summaries,
    tile_keys,
    visit,
)

# A share of the total mass. Sums of floats differ from the integer sums by under a third of this.
_MARGIN = tl.constexpr(4e-5)


@triton.jit
def estimate(
    rows: ProgramRows,
    logits: LogitsView,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    key: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """Two flags: `key` is surely inside the nucleus of the whole row, and surely outside it.

    It bounds the mass above `key` in floats. The tiles' masses often settle it without a read. If
    not, it reads tiles only until the answer is clear. If neither flag is set, `measure` decides.
    """
    scale = log2_scale(get(rows, "temperature"))
    weights = summaries(rows, layout.weights, layout)
    weights *= tl.exp2((float_of(maxima) - peak_logit) * scale)
    total = tl.sum(weights, 1, keep_dims=True)
    share = get(rows, "top_p").to(tl.float32)
    too_little = total * (share - _MARGIN)
    too_much = total * (share + _MARGIN)

    reaching = tile_keys(maxima, layout) > key
    at_most = tl.sum(tl.where(reaching, weights, 0.0), 1, keep_dims=True)
    at_least = tl.zeros_like(at_most)
    unclear = asked & (at_most >= too_little)
    if any_of(unclear):
        listed = list_tiles(rows, unclear & reaching, layout)
        start = 0
        while any_of(unclear & (start < listed)):
            values, ids = visit(rows, logits, listed, start, layout.sweep_tiles, layout)
            masses = tl.exp2((values - peak_logit) * scale)
            above = key_of(values, ids) > key
            at_least += tl.sum(tl.where(above, masses, 0.0), 1, keep_dims=True)
            at_most -= tl.sum(tl.where(above, 0.0, masses), 1, keep_dims=True)
            unclear &= (at_most >= too_little) & (at_least <= too_much)
            start += layout.sweep_tiles
    return asked & (at_most < too_little), asked & (at_least > too_much)


@triton.jit
def measure(
    rows: ProgramRows,
    logits: LogitsView,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    measured: tl.tensor,
    key: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """Whether `key` is outside the nucleus of the `measured` tokens, and how many rank above it.

    It sums integer masses, so the answer is exact.
    """
    scale = log2_scale(get(rows, "temperature"))
    share = get(rows, "top_p")
    listed = list_tiles(rows, asked & (tile_keys(maxima, layout) >= measured), layout)
    total = tl.zeros_like(key)
    mass_above = tl.zeros_like(key)
    count_above = tl.zeros_like(listed)
    start = 0
    while start < tl.max(listed):
        values, ids = visit(rows, logits, listed, start, layout.visit_tiles, layout)
        keys = key_of(values, ids)
        masses = mass_of(values, peak_logit, scale)
        total += tl.sum(tl.where(keys >= measured, masses, 0), 1, keep_dims=True)
        mass_above += tl.sum(tl.where(keys > key, masses, 0), 1, keep_dims=True)
        count_above += tl.sum((keys > key).to(tl.int32), 1, keep_dims=True)
        start += layout.visit_tiles
    return asked & (share < 1) & (mass_above >= share_of(total, share)), count_above
