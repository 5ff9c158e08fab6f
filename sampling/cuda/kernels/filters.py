"""Top-k by bisection over the few tiles that can matter, min-p, and how the filters combine."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling import settings
from samplepool.sampling.cuda.kernels.keys import (
    BROKEN_ORDER,
    LOWEST_ORDER,
    UNMASKED,
    order_of,
    value_of,
    with_ties,
)
from samplepool.sampling.cuda.kernels.rows import (
    LogitsView,
    ProgramRows,
    any_of,
    get,
    list_tiles,
    visit,
)

EXACT_TOP_K = tl.constexpr(settings.EXACT_TOP_K)


@triton.jit
def keeps_exactly_k(rows: ProgramRows) -> tl.tensor:
    return (get(rows, "needs") & EXACT_TOP_K) != 0


@triton.jit
def floor_within(peak_logit: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The cutoff of the logits whose difference from the peak's is at least `gap`."""
    least = peak_logit + gap
    # Round up: at a tiny temperature one float32 step is a large step in probability.
    order = order_of(least) + (least - peak_logit < gap).to(tl.int32)
    return tl.maximum(order, LOWEST_ORDER).to(tl.int64) << 32


@triton.jit
def before_top_p(rows: ProgramRows, peak: tl.tensor, top_k_end: tl.tensor) -> tl.tuple:
    """The cutoff of top-k and min-p, and that of the tokens which top-p takes its share of."""
    top_k = tl.where(keeps_exactly_k(rows), top_k_end, with_ties(top_k_end))
    top_k = tl.where(get(rows, "top_k") > 0, top_k, UNMASKED)

    min_p = floor_within(value_of(peak), get(rows, "log_min_p") * get(rows, "temperature"))

    measured = tl.where(get(rows, "top_p_after_top_k"), top_k, UNMASKED)
    measured = tl.where(get(rows, "top_p_after_min_p"), tl.maximum(measured, min_p), measured)
    return tl.maximum(top_k, min_p), measured


@triton.jit
def kth_tile(maxima: tl.tensor, k: tl.tensor) -> tl.tensor:
    """An order that the k-th largest logit reaches, and that at most k tiles exceed.

    It bisects on the tiles' maxima alone, and so reads no logit.
    """
    present = maxima >= LOWEST_ORDER
    enough = (k > 0) & (tl.sum(present.to(tl.int32), 1, keep_dims=True) >= k)
    low = tl.min(tl.where(present, maxima, BROKEN_ORDER), 1, keep_dims=True)
    low = tl.where(enough, low, LOWEST_ORDER)
    high = tl.where(enough, tl.max(maxima, 1, keep_dims=True), low)
    while any_of(low < high):
        pivot = _middle(low, high)
        count = tl.sum((maxima >= pivot).to(tl.int32), 1, keep_dims=True)
        low, high = _halved(low, high, pivot, count, k)
    return low


@triton.jit
def kth_largest(
    rows: ProgramRows, logits: LogitsView, maxima: tl.tensor, k: tl.tensor, layout: tl.constexpr
) -> tl.tensor:
    """A cutoff that keeps the k largest logits and their ties.

    The slice must be the whole row, and k at most `layout.register_tiles`: the tiles that can
    matter are read once into registers, and the bisection runs on those.
    """
    low = kth_tile(maxima, k)
    high = tl.where(k > 0, tl.max(maxima, 1, keep_dims=True), low)
    listed = list_tiles(rows, (k > 0) & (maxima > low), layout)
    values, _ = visit(rows, logits, listed, 0, layout.register_tiles, layout)
    orders = order_of(values)
    pivot = low + 1  # Often the k best lie in k tiles, and this one count shows it.
    while any_of(low < high):
        count = tl.sum((orders >= pivot).to(tl.int32), 1, keep_dims=True)
        low, high = _halved(low, high, pivot, count, k)
        pivot = _middle(low, high)
    return low.to(tl.int64) << 32


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low | high) - ((low ^ high) >> 1)  # Rounded up, with no overflow.


@triton.jit
def _halved(
    low: tl.tensor, high: tl.tensor, pivot: tl.tensor, count: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """The bounds after `count` reached `pivot`. A count of exactly k ends the search."""
    narrower = tl.where(count > k, high, tl.where(count == k, pivot, pivot - 1))
    new_low = tl.where((low < high) & (count >= k), pivot, low)
    new_high = tl.where(low < high, narrower, high)
    return new_low, new_high
