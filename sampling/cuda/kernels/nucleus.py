"""Whether one token lies inside the nucleus: it does if too little mass ranks above it."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda.kernels.keys import float_of, key_of, log2_scale, mass_of, share_of
from samplepool.sampling.cuda.kernels.rows import (
    Logits,
    Rows,
    any_of,
    get,
    list_tiles,
    summaries,
    tile_keys,
    visit,
)

# Of the total. Sums of floats differ from those of the integer masses by under a third of this.
_MARGIN = tl.constexpr(4e-5)


@triton.jit
def estimate(
    rows: Rows,
    logits: Logits,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    key: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """Surely inside, and surely outside, a nucleus of the whole row.

    The tiles' masses often tell with no read. If not, it reads only until the answer is clear.
    """
    scale = log2_scale(get(rows, "temperature"))
    weights = summaries(rows, layout.weights, layout)
    weights *= tl.exp2((float_of(maxima) - peak_logit) * scale)
    total, share = tl.sum(weights, 1, keep_dims=True), get(rows, "top_p").to(tl.float32)
    too_little, too_much = total * (share - _MARGIN), total * (share + _MARGIN)

    reaching = tile_keys(maxima, layout) > key
    at_most = tl.sum(tl.where(reaching, weights, 0.0), 1, keep_dims=True)
    at_least = tl.zeros_like(at_most)
    unclear = asked & (at_most >= too_little)
    if any_of(unclear):
        listed, start = list_tiles(rows, unclear & reaching, layout), 0
        while any_of(unclear & (start < listed)):
            values, ids = visit(rows, logits, listed, start, layout.swept, layout)
            masses, above = tl.exp2((values - peak_logit) * scale), key_of(values, ids) > key
            at_least += tl.sum(tl.where(above, masses, 0.0), 1, keep_dims=True)
            at_most -= tl.sum(tl.where(above, 0.0, masses), 1, keep_dims=True)
            unclear &= (at_most >= too_little) & (at_least <= too_much)
            start += layout.swept
    return asked & (at_most < too_little), asked & (at_least > too_much)


@triton.jit
def measure(
    rows: Rows,
    logits: Logits,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    measured: tl.tensor,
    key: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """Exactly whether it is outside a nucleus of the `measured` tokens, and how many precede it."""
    scale, share = log2_scale(get(rows, "temperature")), get(rows, "top_p")
    listed = list_tiles(rows, asked & (tile_keys(maxima, layout) >= measured), layout)
    total, mass_above, count_above = tl.zeros_like(key), tl.zeros_like(key), tl.zeros_like(listed)
    start = 0
    while start < tl.max(listed):
        values, ids = visit(rows, logits, listed, start, layout.raced, layout)
        keys, masses = key_of(values, ids), mass_of(values, peak_logit, scale)
        total += tl.sum(tl.where(keys >= measured, masses, 0), 1, keep_dims=True)
        mass_above += tl.sum(tl.where(keys > key, masses, 0), 1, keep_dims=True)
        count_above += tl.sum((keys > key).to(tl.int32), 1, keep_dims=True)
        start += layout.raced
    return asked & (share < 1) & (mass_above >= share_of(total, share)), count_above
