"""Whole passes over a row: the totals behind logprobs and masks, and the edited logits."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.keys import (
    BROKEN,
    EVERYTHING,
    INFINITY,
    is_sound,
    key_of,
    log2_scale,
    mass_of,
    value_of,
    with_ties,
)
from samplepool.sampling.cuda.kernels.rows import any_of, get, logits_of, read_from, rows_of

PEAK, CHOSEN = tl.constexpr(formats.PEAK), tl.constexpr(formats.CHOSEN)
MASS, RANK = tl.constexpr(formats.MASS), tl.constexpr(formats.RANK)
LAST_RANK, SIZE = tl.constexpr(formats.LAST_RANK), tl.constexpr(formats.SIZE)
FOUND, LISTED = tl.constexpr(formats.FOUND), tl.constexpr(formats.LISTED)


@triton.jit(do_not_specialize=["stride"])
def sum_up(
    table: tl.tensor,
    rooms: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    reports: tl.tensor,
    stride: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Add this block's part to each row's line of `reports`. Its `top_k` likeliest are listed."""
    rows = rows_of(table, rooms, layout)
    peak, source = tl.load(peaks + 2 * rows.number, rows.live, 0), get(rows, "source")
    sound, survivors_only = rows.live & is_sound(peak), get(rows, "survivors_only")
    chosen = tl.load(peaks + 2 * rows.number + 1, rows.live, 0)
    line = reports + rows.number * stride
    if tl.program_id(1) == 0:
        tl.store(line + PEAK, peak, rows.live)
        tl.store(line + CHOSEN, chosen, rows.live)

    kept = tl.where(survivors_only, tl.load(cutoffs + source, survivors_only, 0), EVERYTHING)
    first = tl.program_id(1) * layout.swept
    tiles = first + tl.arange(0, layout.swept)[None, :]
    present = sound & (tiles * layout.tile < layout.width)
    if any_of(present & (tl.load(rows.room + layout.maxima + tiles, present, 0) >= kept >> 32)):
        values, ids = read_from(logits_of(rows, rooms, layout), first, layout.swept, sound, layout)
        keys = key_of(values, ids)
        inside = sound & (keys >= kept) & (ids < layout.first_id + layout.width)
        masses = mass_of(values, value_of(peak), log2_scale(get(rows, "temperature")))
        last = tl.where(get(rows, "top_k") > 0, get(rows, "top_k_end"), BROKEN)
        _add(line + MASS, tl.where(inside, masses, 0), sound)
        _add(line + RANK, (inside & (keys >= with_ties(chosen))).to(tl.int32), sound)
        _add(line + LAST_RANK, (inside & (keys >= with_ties(last))).to(tl.int32), sound)
        _add(line + SIZE, inside.to(tl.int32), sound)
        listed = inside & (keys >= last)
        count = tl.sum(listed.to(tl.int32), 1, keep_dims=True)
        if any_of(count > 0):
            before = tl.atomic_add(line + FOUND, count.to(tl.int64), count > 0, "relaxed")
            place = (LISTED - 1) + before + tl.cumsum(listed.to(tl.int32), 1)
            tl.store(line + place, keys, listed)


@triton.jit
def _add(total: tl.tensor, amounts: tl.tensor, where: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(amounts, 1, keep_dims=True).to(tl.int64), where, "relaxed")


@triton.jit
def spell_out(
    table: tl.tensor, rooms: tl.tensor, cutoffs: tl.tensor, spelled: tl.tensor, layout: tl.constexpr
) -> None:
    """Write each line's edited logits to its row of `spelled`."""
    rows = rows_of(table, rooms, layout)
    logits, first = logits_of(rows, rooms, layout), tl.program_id(1) * layout.swept
    values, ids = read_from(logits, first, layout.swept, rows.live, layout)
    index = ids - layout.first_id
    survivors_only = get(rows, "survivors_only")
    cutoff = tl.load(cutoffs + get(rows, "source"), survivors_only, 0)
    dropped = survivors_only & (key_of(values, ids) < cutoff)
    places, present = spelled + rows.number * layout.width + index, index < layout.width
    tl.store(places, tl.where(dropped, -INFINITY, values), rows.live & present)
