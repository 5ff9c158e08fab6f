"""The one full read that every row needs. It leaves three numbers for each tile.

They are the largest logit, a bound on the best score plus noise, and the approximate mass. The last
two only let later kernels skip tiles. So their rounding, which depends on the split, reaches no
result.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda.kernels.keys import (
    ANY_ID,
    BROKEN,
    EVERYTHING,
    INFINITY,
    LOG2_E,
    key_of,
    log2_scale,
    order_of,
)
from samplepool.sampling.cuda.kernels.noise import stream_key, token_bits
from samplepool.sampling.cuda.kernels.rows import (
    GROUP,
    LogitsView,
    any_of,
    get,
    logits_of,
    maxima_of,
    put,
    read,
    read_from,
    rows_of,
    tile_keys,
)

# A float's bits, read as an integer, fall short of its logarithm in base 2 by at most 0.0861.
_BOUND_SLACK = tl.constexpr(0.09)


@triton.jit
def key_noise(table: tl.tensor, scratch: tl.tensor, layout: tl.constexpr) -> None:
    """Compute each row's noise key once, for all the programs that need it."""
    rows = rows_of(table, scratch, layout)
    seed_low = get(rows, "seed_low")
    seed_high = get(rows, "seed_high")
    left, right = stream_key(seed_low, seed_high, get(rows, "choice"), get(rows, "position"))
    put(rows, "noise_left", left, rows.live)
    put(rows, "noise_right", right, rows.live)


@triton.jit
def scan(table: tl.tensor, scratch: tl.tensor, layout: tl.constexpr) -> None:
    """Summarize one block of tiles. A NaN counts as +inf, which marks the row as broken."""
    rows = rows_of(table, scratch, layout)
    if any_of(rows.live):
        # In this order a thread holds a quarter of a tile, which leaves little to shuffle.
        shape: tl.constexpr = (
            layout.rows,
            layout.tile // layout.run,
            layout.sweep_tiles,
            layout.run,
        )
        each: tl.constexpr = layout.tile // GROUP.value
        first = tl.program_id(1) * layout.sweep_tiles
        number = tl.arange(0, layout.sweep_tiles * each)[None, :]
        groups = (first + number % layout.sweep_tiles) * each + number // layout.sweep_tiles

        logits = logits_of(rows, scratch, layout)
        random = rows.live & ~get(rows, "greedy")
        ragged = any_of((first + layout.sweep_tiles) * layout.tile > logits.limit)
        values, ids = read(logits, groups, rows.live, ragged, layout)
        values = tl.reshape(tl.where(values < INFINITY, values, INFINITY), shape)
        largest = tl.max(tl.max(values, 1), 2)
        summary = rows.scratch + first + tl.arange(0, layout.sweep_tiles)[None, :]
        tl.store(summary + layout.maxima, order_of(largest), rows.live)

        if any_of(random):
            gaps = values - tl.where(largest > -INFINITY, largest, 0.0)[:, None, :, None]
            weights = tl.exp2(gaps * log2_scale(get(rows, "temperature"))[:, :, None, None])
            weight = tl.sum(tl.sum(weights, 1), 2)
            tl.store(summary + layout.weights, weight.to(tl.int32, bitcast=True), random)

            # The noise is at most -log(uniform), so log(weight / uniform) bounds a score.
            bits = token_bits(get(rows, "noise_left"), get(rows, "noise_right"), ids.to(tl.uint32))
            uniforms = tl.reshape(bits.to(tl.float32).to(tl.int32, bitcast=True), shape)
            ratio = tl.max(tl.max(weights.to(tl.int32, bitcast=True) - uniforms, 1), 2)
            score_bounds = (ratio.to(tl.float32) * 2.0**-23 + (32 + _BOUND_SLACK)) * (1 / LOG2_E)
            tl.store(summary + layout.score_bounds, score_bounds.to(tl.int32, bitcast=True), random)


@triton.jit
def find_peaks(
    table: tl.tensor,
    scratch: tl.tensor,
    outcomes: tl.tensor,
    peaks: tl.tensor,
    reporting: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """`peaks` is [rows, 2]: the slice's best key, and in a report the key of the row's token."""
    rows = rows_of(table, scratch, layout)
    logits = logits_of(rows, scratch, layout)
    best_tile = tl.max(tile_keys(maxima_of(rows, layout), layout), 1, keep_dims=True)
    start = ((best_tile & ANY_ID).to(tl.int32) ^ ANY_ID) - layout.first_id
    values, ids = _around(logits, start, rows.live, layout)
    keys = key_of(values, ids)
    broken = (best_tile >= BROKEN) | get(rows, "failed")
    peak = tl.where(broken, BROKEN, tl.max(keys, 1, keep_dims=True))
    tl.store(peaks + 2 * rows.number, peak, rows.live)

    if reporting:
        token = tl.load(outcomes + 2 * get(rows, "source"), rows.live, -1).to(tl.int32)
        tl.store(peaks + 2 * rows.number + 1, key_of_token(logits, token, layout), rows.live)


@triton.jit
def key_of_token(logits: LogitsView, token: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Its key, or EVERYTHING if it is not in this slice."""
    at = token - layout.first_id
    ours = (at >= 0) & (at < layout.width)
    values, ids = _around(logits, at, ours, layout)
    found = tl.where(ours & (ids == token), key_of(values, ids), EVERYTHING)
    return tl.max(found, 1, keep_dims=True)


@triton.jit
def _around(
    logits: LogitsView, index: tl.tensor, wanted: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    """The logits and ids of some tiles around `index`.

    One tile would do, but given fewer logits than threads, Triton has each thread read them all.
    """
    first = index // (layout.visit_tiles * layout.tile) * layout.visit_tiles
    return read_from(logits, first, layout.visit_tiles, wanted, layout)
