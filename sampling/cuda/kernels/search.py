"""Radix selection: the key at which a running count or mass is reached, in seven fixed rounds.

In a round, many programs tally a row's keys by one byte, shards add their tallies up, and one
program picks the byte. A round reads only the tiles that the last one found keys in, and a row
that is settled early does nothing in the rounds left.

Keys below a row's floor are known not to matter. Floors differ between shards, and so may the
cutoffs found, but together they keep the same tokens.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.filters import before_top_p, kth_tile
from samplepool.sampling.cuda.kernels.keys import (
    UNMASKED,
    is_valid,
    key_of,
    log2_scale,
    mass_of,
    order_of,
    share_of,
    value_of,
)
from samplepool.sampling.cuda.kernels.rows import (
    ProgramRows,
    any_of,
    get,
    list_tiles,
    logits_of,
    maxima_of,
    put,
    rows_of,
    tile_keys,
    visit,
)

SHIFTS = (56, 48, 40, 32, 16, 8, 0)  # A key's byte at 24 is always 0.
LOGIT_ROUNDS = 4  # These settle the logit. The later rounds only tell ties apart.
BINS = tl.constexpr(formats.BINS)
_FIRST_SHIFT = tl.constexpr(SHIFTS[0])
_HIGHEST = tl.constexpr(2**63 - 1)
_HOT_BIN = tl.constexpr(64)  # A bin is hot if it gets over 1 in 64 of the keys read.


@triton.jit
def begin(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    bins: tl.tensor,
    by_mass: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """Start the search for the end of top-k or, with `by_mass`, for the end of top-p."""
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    maxima = maxima_of(rows, layout)
    searching = get(rows, "searched") & is_valid(peak)
    if by_mass:
        share = get(rows, "top_p")
        searching &= share < 1
        _, measured = before_top_p(rows, peak, get(rows, "top_k_end"))
        # Even the largest vocabulary of tokens this light has less mass than top-p leaves out.
        light = tl.log((1 - share).to(tl.float32) * 2.0**-23) * get(rows, "temperature")
        floor = tl.maximum(order_of(value_of(peak) + light).to(tl.int64) << 32, measured)
    else:
        k = tl.where(searching, get(rows, "top_k"), 0)
        searching &= k > 0
        kept = tl.load(cutoffs + get(rows, "source"), get(rows, "survivors_only"), UNMASKED)
        floor = tl.maximum(kth_tile(maxima, k).to(tl.int64) << 32, kept)
        measured = floor
        put(rows, "target", k, searching)
    listed = list_tiles(rows, searching & (tile_keys(maxima, layout) >= measured), layout)
    put(rows, "searching", searching, rows.live)
    put(rows, "listed", listed, rows.live)
    put(rows, "measured", measured, searching)
    put(rows, "floor", floor, searching)
    put(rows, "high", _HIGHEST, searching)
    tl.store(rows.scratch + layout.last_round + tl.arange(0, layout.tiles)[None, :], -1, searching)
    tl.store(bins + rows.number * BINS + tl.arange(0, BINS)[None, :], 0, rows.live)


@triton.jit(do_not_specialize=["shift"])
def tally(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    bins: tl.tensor,
    shift: tl.tensor,
    by_mass: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """Add the count or mass of the keys still in range to the bins of their byte at `shift`.

    Bin 0 is for the highest keys.
    """
    rows = rows_of(table, scratch, layout)
    listed = get(rows, "listed")
    start = tl.program_id(1) * layout.visit_tiles
    if start < tl.max(listed):
        logits = logits_of(rows, scratch, layout)
        own_bins = bins + rows.number * BINS
        floor = get(rows, "floor")
        high = get(rows, "high")
        measured = get(rows, "measured")
        peak_logit = value_of(tl.load(peaks + 2 * rows.number, rows.live, 0))
        scale = log2_scale(get(rows, "temperature"))
        while start < tl.max(listed):
            values, ids = visit(rows, logits, listed, start, layout.visit_tiles, layout)
            keys = key_of(values, ids)
            inside = (keys >= floor) & (keys <= high) & (listed > 0)
            digits = tl.where(inside, ((high >> shift) - (keys >> shift)).to(tl.int32), BINS)
            if by_mass:
                amounts = mass_of(values, peak_logit, scale)
                if shift == _FIRST_SHIFT:  # The light tokens count toward the total.
                    light = tl.where((keys < floor) & (keys >= measured), amounts, 0)
                    rest = tl.sum(light, 1, keep_dims=True)
                    tl.atomic_add(own_bins + (BINS - 1), rest, (listed > 0) & (rest > 0), "relaxed")
            else:
                amounts = inside.to(tl.int64)
            add_to_bins(own_bins, digits, amounts)
            tile = (ids - layout.first_id) // layout.tile
            tl.store(rows.scratch + layout.last_round + tile, shift, inside)
            start += tl.num_programs(1) * layout.visit_tiles


@triton.jit
def add_to_bins(bins: tl.tensor, digits: tl.tensor, amounts: tl.tensor) -> None:
    """Atomic additions to one address wait for each other, so a hot bin is summed here first."""
    size: tl.constexpr = digits.shape[1]
    lanes = tl.arange(0, size)[None, :]
    # This is a scalar because Triton 3.6 crashes on a tensor that only a loop's condition reads.
    in_one_bin = tl.max(tl.sum((digits < BINS).to(tl.int32), 1))
    while in_one_bin > size // _HOT_BIN:
        # Take the last lane's bin. The more keys a bin has, the likelier it is to be that one.
        last = tl.max(tl.where(digits < BINS, lanes * BINS + digits, -1), 1, keep_dims=True)
        alike = (digits == last % BINS) & (last >= 0)
        together = tl.sum(tl.where(alike, amounts, 0), 1, keep_dims=True)
        tl.atomic_add(bins + last % BINS, together, last >= 0, "relaxed")
        in_one_bin = tl.max(tl.sum(alike.to(tl.int32), 1))
        digits = tl.where(alike, BINS, digits)
    tl.atomic_add(bins + digits, amounts, digits < BINS, "relaxed")


@triton.jit(do_not_specialize=["shift"])
def narrow(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    bins: tl.tensor,
    shift: tl.tensor,
    by_mass: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """Pick the bin in which the target is reached, and raise the floor to that bin's start."""
    rows = rows_of(table, scratch, layout)
    searching = get(rows, "searching") != 0
    if any_of(searching):
        digits = tl.arange(0, BINS)[None, :]
        amounts = tl.load(bins + rows.number * BINS + digits, searching, 0)
        target = get(rows, "target")
        total = tl.sum(amounts, 1, keep_dims=True)
        if by_mass:  # noqa: SIM102 (only this condition is settled when compiling)
            if shift == _FIRST_SHIFT:
                target = share_of(total, get(rows, "top_p"))
        short = tl.cumsum(amounts, 1) < target
        digit = tl.sum(short.to(tl.int32), 1, keep_dims=True)
        target -= tl.sum(tl.where(short, amounts, 0), 1, keep_dims=True)
        amount = tl.sum(tl.where(digits == digit, amounts, 0), 1, keep_dims=True)

        # The bin has the keys from `edge` to `high`. No bin is picked if the keys fall short.
        edge = ((get(rows, "high") >> shift) - digit) << shift
        floor = tl.where(digit < BINS, tl.maximum(get(rows, "floor"), edge), UNMASKED)
        high = edge | ((tl.full((), 1, tl.int64) << tl.where(shift == 32, 24, shift)) - 1)
        settled = _holds_one(rows, peaks, amount, edge) if by_mass else amount == target
        goes_on = searching & ~settled & (digit < BINS)
        rounds = rows.scratch + layout.last_round + tl.arange(0, layout.tiles)[None, :]
        last_round = tl.load(rounds, goes_on, -1)
        reaching = tile_keys(maxima_of(rows, layout), layout) >= floor
        listed = list_tiles(rows, (last_round == shift) & reaching, layout)

        put(rows, "top_p_end" if by_mass else "top_k_end", floor, searching)
        put(rows, "searching", goes_on, searching)
        put(rows, "listed", listed, searching)
        put(rows, "floor", floor, searching)
        put(rows, "high", high, searching)
        put(rows, "target", target, searching)
        tl.store(bins + rows.number * BINS + digits, 0, searching)


@triton.jit
def _holds_one(rows: ProgramRows, peaks: tl.tensor, mass: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """Whether a bin is too light for two tokens, with room for an exponential's rounding."""
    peak_logit = value_of(tl.load(peaks + 2 * rows.number, rows.live, 0))
    edge_logit = value_of(tl.maximum(edge, UNMASKED))
    lightest = mass_of(edge_logit, peak_logit, log2_scale(get(rows, "temperature")))
    return (lightest > 4) & (mass < lightest + (lightest >> 1))
