"""Whole passes over a row: the totals behind logprobs and masks, and the edited logits."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.keys import (
    BROKEN,
    EVERYTHING,
    INFINITY,
    is_valid,
    key_of,
    log2_scale,
    mass_of,
    value_of,
    with_ties,
)
from samplepool.sampling.cuda.kernels.rows import any_of, get, logits_of, read_from, rows_of

PEAK = tl.constexpr(formats.PEAK)
CHOSEN = tl.constexpr(formats.CHOSEN)
MASS = tl.constexpr(formats.MASS)
RANK = tl.constexpr(formats.RANK)
LAST_RANK = tl.constexpr(formats.LAST_RANK)
SIZE = tl.constexpr(formats.SIZE)
FOUND = tl.constexpr(formats.FOUND)
LISTED = tl.constexpr(formats.LISTED)


@triton.jit(do_not_specialize=["stride"])
def sum_up(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    reports: tl.tensor,
    stride: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Add one block's part to each row's report, and list those of its `top_k` likeliest tokens.

    All totals are integers, so the order in which blocks add to them does not matter.
    """
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    source = get(rows, "source")
    valid = rows.live & is_valid(peak)
    survivors_only = get(rows, "survivors_only")
    kept = tl.where(survivors_only, tl.load(cutoffs + source, survivors_only, 0), EVERYTHING)
    chosen = tl.load(peaks + 2 * rows.number + 1, rows.live, 0)
    chosen = tl.where(chosen >= kept, chosen, EVERYTHING)  # A forced token may lie outside.
    report = reports + rows.number * stride
    if tl.program_id(1) == 0:
        tl.store(report + PEAK, peak, rows.live)
        tl.store(report + CHOSEN, chosen, rows.live)

    first = tl.program_id(1) * layout.sweep_tiles
    tiles = first + tl.arange(0, layout.sweep_tiles)[None, :]
    present = valid & (tiles * layout.tile < layout.width)
    if any_of(present & (tl.load(rows.scratch + layout.maxima + tiles, present, 0) >= kept >> 32)):
        values, ids = read_from(
            logits_of(rows, scratch, layout), first, layout.sweep_tiles, valid, layout
        )
        keys = key_of(values, ids)
        inside = valid & (keys >= kept) & (ids < layout.first_id + layout.width)
        masses = mass_of(values, value_of(peak), log2_scale(get(rows, "temperature")))
        last = tl.where(get(rows, "top_k") > 0, get(rows, "top_k_end"), BROKEN)
        _add(report + MASS, tl.where(inside, masses, 0), valid)
        _add(report + RANK, (inside & (keys >= with_ties(chosen))).to(tl.int32), valid)
        _add(report + LAST_RANK, (inside & (keys >= with_ties(last))).to(tl.int32), valid)
        _add(report + SIZE, inside.to(tl.int32), valid)
        listed = inside & (keys >= last)
        count = tl.sum(listed.to(tl.int32), 1, keep_dims=True)
        if any_of(count > 0):
            before = tl.atomic_add(report + FOUND, count.to(tl.int64), count > 0, "relaxed")
            place = (LISTED - 1) + before + tl.cumsum(listed.to(tl.int32), 1)
            tl.store(report + place, keys, listed)


@triton.jit
def _add(total: tl.tensor, amounts: tl.tensor, where: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(amounts, 1, keep_dims=True).to(tl.int64), where, "relaxed")


@triton.jit
def write_logits(
    table: tl.tensor, scratch: tl.tensor, cutoffs: tl.tensor, out: tl.tensor, layout: tl.constexpr
) -> None:
    """Write each row's edited logits to `out`, which is [rows, width]."""
    rows = rows_of(table, scratch, layout)
    logits = logits_of(rows, scratch, layout)
    first = tl.program_id(1) * layout.sweep_tiles
    values, ids = read_from(logits, first, layout.sweep_tiles, rows.live, layout)
    index = ids - layout.first_id
    survivors_only = get(rows, "survivors_only")
    cutoff = tl.load(cutoffs + get(rows, "source"), survivors_only, 0)
    dropped = survivors_only & (key_of(values, ids) < cutoff)
    places = out + rows.number * layout.width + index
    present = index < layout.width
    tl.store(places, tl.where(dropped, -INFINITY, values), rows.live & present)
