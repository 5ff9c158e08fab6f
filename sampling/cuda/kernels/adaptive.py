"""Top-n-sigma, typical-p, epsilon and eta: the filters that adapt to a statistic of the row.

Each needs what the filters before it have left, and typical-p may drop the peak. So a row that has
one gets a mask of its own, from which all its filters in turn clear bits. It is then drawn from
with no filter.

A filter has three parts. Many programs add up integers, which no split or order can change. One
program turns the sums into a floor or a band. Then `restrict` clears the bits of all other tokens.
"""

# mypy: disable-error-code="untyped-decorator"
import math

import triton
import triton.language as tl

from samplepool.sampling import primitives
from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.filters import floor_within
from samplepool.sampling.cuda.kernels.keys import (
    BROKEN_ORDER,
    INFINITY,
    LOWEST_ORDER,
    UNIT_MASS,
    UNMASKED,
    float_of,
    is_valid,
    key_of,
    log2_scale,
    mass_of,
    order_of,
    share_of,
    value_of,
)
from samplepool.sampling.cuda.kernels.rows import (
    GROUP,
    ProgramRows,
    any_of,
    get,
    logits_of,
    put,
    read_from,
    rows_of,
)
from samplepool.sampling.cuda.kernels.search import BINS, add_to_bins

# The stages, in their order. The first only finds the scale of the second's sums.
EXTENT = tl.constexpr(0)
SIGMA = tl.constexpr(1)
CUTOFF = tl.constexpr(2)  # Top-k, top-p and min-p.
TYPICAL = tl.constexpr(3)
EPSILON = tl.constexpr(4)
ETA = tl.constexpr(5)
DISTANCE_SHIFTS = (24, 16, 8, 0)  # The rounds of the search for typical-p's radius.

_SUMS = tl.constexpr(formats.SUMS)
_SPREAD_BITS = tl.constexpr(primitives.SPREAD_BITS)
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def open_mask(table: tl.tensor, scratch: tl.tensor, layout: tl.constexpr) -> None:
    """Start each row's own mask as a copy of the one that it came with."""
    rows = rows_of(table, scratch, layout)
    word = tl.arange(0, layout.tiles * layout.tile // GROUP.value)[None, :]
    present = rows.live & (word * GROUP < layout.width)
    first = get(rows, "first_mask_address")
    bits = tl.load(first.to(tl.pointer_type(tl.int64)) + word, present & (first != 0), -1)
    tl.store(get(rows, "mask_address").to(tl.pointer_type(tl.int64)) + word, bits, present)


@triton.jit(do_not_specialize=["stage"])
def add_up(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    stage: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Add one block's part to the sums of the rows that have the stage's filter.

    For EXTENT, that is the depth of the lowest unmasked logit below +inf, as a maximum. For SIGMA,
    the count of unmasked logits, and the sums of their gaps to the peak and of the squares. For the
    others, the mass, and the sum of mass times the score's size in base 2.
    """
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    uses = _uses(rows, peak, stage)
    if _has_tokens(rows, uses, layout):
        values, _ = _read_part(rows, scratch, uses, layout)
        unmasked = values > -INFINITY
        own = sums + rows.number * _SUMS
        if stage == EXTENT:
            lowest = tl.min(tl.where(unmasked, order_of(values), BROKEN_ORDER), 1, keep_dims=True)
            tl.atomic_max(own, -lowest.to(tl.int64) + BROKEN_ORDER, uses, "relaxed")
        elif stage == SIGMA:
            step = get(rows, "spread_scale")
            gaps = tl.where(unmasked, value_of(peak) * step - values * step + 0.5, 0.0)
            steps = gaps.to(tl.int32).to(tl.int64)
            _add(own, unmasked.to(tl.int64), uses)
            _add(own + 1, steps, uses)
            _add(own + 2, steps * steps, uses)
        else:
            scale = log2_scale(get(rows, "temperature"))
            depths = (value_of(peak) - values) * scale
            weighted = tl.where(depths < 64, tl.exp2(-depths) * depths * UNIT_MASS, 0.0)
            _add(own, mass_of(values, value_of(peak), scale), uses)
            _add(own + 1, weighted.to(tl.int64), uses)


@triton.jit(do_not_specialize=["stage"])
def settle(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    cutoffs: tl.tensor,
    stage: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Turn the sums into what `restrict` keeps or, for TYPICAL, into the start of its search."""
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    peak_logit = value_of(peak)
    uses = _uses(rows, peak, stage)
    first = tl.load(sums + rows.number * _SUMS, uses, 1)
    total = first.to(tl.float64)
    mean = tl.load(sums + rows.number * _SUMS + 1, uses, 0).to(tl.float64) / total
    temperature = get(rows, "temperature").to(tl.float64)
    floor = tl.zeros_like(peak) + UNMASKED
    if stage == EXTENT:
        lowest = float_of((-first + BROKEN_ORDER).to(tl.int32))
        extent = peak_logit.to(tl.float64) - lowest.to(tl.float64)
        exponent = (extent.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1022
        power = tl.where(extent > 0, tl.minimum(_SPREAD_BITS - exponent, 100), 0)
        put(rows, "spread_scale", ((power + 127) << 23).to(tl.float32, bitcast=True), uses)
    elif stage == SIGMA:
        squares = tl.load(sums + rows.number * _SUMS + 2, uses, 0).to(tl.float64) / total
        variance = tl.maximum(squares - mean * mean, 0.0)
        sigma = tl.sqrt(variance) / get(rows, "spread_scale").to(tl.float64)
        gap = -get(rows, "top_n_sigma").to(tl.float64) * sigma
        floor = floor_within(peak_logit, gap.to(tl.float32))
    elif stage == CUTOFF:
        floor = tl.load(cutoffs + rows.number, uses, 0)
    elif stage == TYPICAL:
        put(rows, "center", (-mean * _LN_2 * temperature).to(tl.float32), uses)
        put(rows, "target", share_of(first, get(rows, "typical_p")), uses)
    else:
        # A token's probability is its weight over the total, and the entropy is the log of the
        # total less the mean score.
        log_eta = get(rows, "log_eta").to(tl.float64)
        log_least = tl.where(stage == ETA, log_eta, get(rows, "log_epsilon").to(tl.float64))
        score = log_least + tl.log(total / UNIT_MASS)
        score = tl.where(stage == ETA, tl.minimum(score, log_eta / 2 - mean * _LN_2), score)
        floor = floor_within(peak_logit, (tl.minimum(score, 0.0) * temperature).to(tl.float32))
    put(rows, "floor", floor, uses)
    put(rows, "radius", tl.zeros_like(first).to(tl.int32), uses)


@triton.jit(do_not_specialize=["shift"])
def tally_distances(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    bins: tl.tensor,
    shift: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Add up masses by the byte at `shift` of the distances whose higher bytes are the radius's."""
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    uses = _uses(rows, peak, TYPICAL)
    if _has_tokens(rows, uses, layout):
        values, _ = _read_part(rows, scratch, uses, layout)
        leading = _distances(rows, values, peak) >> shift
        masses = mass_of(values, value_of(peak), log2_scale(get(rows, "temperature")))
        inside = uses & (masses > 0) & (leading >> 8 == get(rows, "radius") >> shift >> 8)
        add_to_bins(bins + rows.number * BINS, tl.where(inside, leading & 255, BINS), masses)


@triton.jit(do_not_specialize=["shift"])
def pick_distance(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    bins: tl.tensor,
    shift: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Give the radius the byte of the bin in which the target is reached."""
    rows = rows_of(table, scratch, layout)
    uses = _uses(rows, tl.load(peaks + 2 * rows.number, rows.live, 0), TYPICAL)
    amounts = tl.load(bins + rows.number * BINS + tl.arange(0, BINS)[None, :], uses, 0)
    target = get(rows, "target")
    short = tl.cumsum(amounts, 1) < target
    radius = get(rows, "radius") | tl.sum(short.to(tl.int32), 1, keep_dims=True) << shift
    target -= tl.sum(tl.where(short, amounts, 0), 1, keep_dims=True)
    tl.debug_barrier()
    put(rows, "radius", radius, uses)
    put(rows, "target", target, uses)


@triton.jit(do_not_specialize=["stage"])
def restrict(
    table: tl.tensor, scratch: tl.tensor, peaks: tl.tensor, stage: tl.tensor, layout: tl.constexpr
) -> None:
    """Clear the mask's bits of one block's tokens that the stage's filter drops."""
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    uses = _uses(rows, peak, stage)
    if _has_tokens(rows, uses, layout):
        values, ids = _read_part(rows, scratch, uses, layout)
        kept = (values > -INFINITY) & (key_of(values, ids) >= get(rows, "floor"))
        if stage == TYPICAL:
            kept &= _distances(rows, values, peak) <= get(rows, "radius")
        bits = kept.to(tl.int64) << ((ids - layout.first_id) % GROUP).to(tl.int64)
        groups: tl.constexpr = layout.visit_tiles * layout.tile // GROUP.value
        by_group = tl.reshape(bits, (layout.rows, GROUP.value // layout.run, groups, layout.run))
        words = tl.sum(tl.sum(by_group, 1), 2)
        word = tl.program_id(1) * groups + tl.arange(0, groups)[None, :]
        mask = get(rows, "mask_address").to(tl.pointer_type(tl.int64))
        tl.store(mask + word, words, uses & (word * GROUP < layout.width))


@triton.jit
def _uses(rows: ProgramRows, peak: tl.tensor, stage: tl.tensor) -> tl.tensor:
    """Whether the row is valid, and has the stage's filter."""
    stage += tl.zeros_like(peak)  # The interpreter makes integers of a scalar's broadcast booleans.
    uses = (get(rows, "top_n_sigma") > 0) & (stage <= SIGMA)
    uses |= (get(rows, "typical_p") < 1) & (stage == TYPICAL)
    uses |= (get(rows, "log_epsilon") > -INFINITY) & (stage == EPSILON)
    uses |= (get(rows, "log_eta") > -INFINITY) & (stage == ETA)
    return rows.live & is_valid(peak) & (uses | (stage == CUTOFF))


@triton.jit
def _has_tokens(rows: ProgramRows, uses: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Whether the last scan found an unmasked logit in this program's block of such a row."""
    tiles = tl.program_id(1) * layout.visit_tiles + tl.arange(0, layout.visit_tiles)[None, :]
    present = uses & (tiles * layout.tile < layout.width)
    maxima = tl.load(rows.scratch + layout.maxima + tiles, present, 0)
    return any_of(present & (maxima >= LOWEST_ORDER))


@triton.jit
def _read_part(
    rows: ProgramRows, scratch: tl.tensor, uses: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    first = tl.program_id(1) * layout.visit_tiles
    return read_from(logits_of(rows, scratch, layout), first, layout.visit_tiles, uses, layout)


@triton.jit
def _distances(rows: ProgramRows, values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """The bits of how far each logit's gap to the peak is from the mean gap. They rise with it.

    That is the temperature times the distance of the token's surprise from the entropy.
    """
    return tl.abs(values - value_of(peak) - get(rows, "center")).to(tl.int32, bitcast=True)


@triton.jit
def _add(total: tl.tensor, amounts: tl.tensor, where: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(amounts, 1, keep_dims=True), where, "relaxed")
