"""The Gumbel-max. One program takes a row, and reads only the tiles that could hold the winner."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling import results
from samplepool.sampling.cuda.kernels.filters import before_top_p, keeps_exactly_k, kth_largest
from samplepool.sampling.cuda.kernels.keys import (
    ANY_ID,
    EVERYTHING,
    INFINITY,
    UNMASKED,
    float_of,
    is_sound,
    key_of,
    value_of,
    with_ties,
)
from samplepool.sampling.cuda.kernels.noise import gumbel, token_bits
from samplepool.sampling.cuda.kernels.nucleus import estimate, measure
from samplepool.sampling.cuda.kernels.rows import (
    Logits,
    Rows,
    any_of,
    get,
    list_tiles,
    logits_of,
    maxima_of,
    rows_of,
    summaries,
    tile_keys,
    visit,
)

NO_TOKEN = tl.constexpr(results.NO_TOKEN)
_HOPELESS = tl.constexpr(-4.0)  # The peak always survives, and scores at least -3.2.
_BAND = tl.constexpr(2.0)  # Tiles whose bounds lie this near the best one are read together.


@triton.jit
def draw(
    table: tl.tensor,
    rooms: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    winners: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """A winner is the key of a perturbed score. Only searched and greedy rows get a true cutoff."""
    rows = rows_of(table, rooms, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    random = rows.live & is_sound(peak) & ~get(rows, "greedy")
    winner, cutoff = peak, peak
    if any_of(random):
        logits, maxima = logits_of(rows, rooms, layout), maxima_of(rows, layout)
        searched, top_k_end = get(rows, "searched"), get(rows, "top_k_end")
        k = tl.where(random & ~searched, get(rows, "top_k"), 0)
        if any_of(k > 0):
            top_k_end = tl.where(k > 0, kth_largest(rows, logits, maxima, k, layout), top_k_end)
        kept, measured = before_top_p(rows, peak, top_k_end)
        has_top_p = get(rows, "top_p") < 1
        kept = tl.where(searched & has_top_p, tl.maximum(kept, get(rows, "top_p_end")), kept)
        cutoff = tl.where(random, kept, peak)

        # The winner among more tokens than the nucleus also wins the nucleus if it lies inside,
        # and if not, it rules out all that ranks below it. So the nucleus's end is never needed.
        pending, peak_logit = random, value_of(peak)
        while any_of(pending):
            leader, key = _race(rows, logits, maxima, peak_logit, kept, pending, layout)
            winner = tl.where(pending, leader, winner)
            doubtful = pending & ~searched & (key != peak)
            unsure, refused = doubtful & has_top_p, tl.zeros_like(pending)
            whole = unsure & (measured == UNMASKED)
            if any_of(whole):
                inside, refused = estimate(rows, logits, maxima, peak_logit, key, whole, layout)
                unsure &= ~inside & ~refused
            tied = doubtful & ~refused & keeps_exactly_k(rows) & (with_ties(key) == top_k_end)
            if any_of(unsure | tied):
                outside, place = measure(
                    rows, logits, maxima, peak_logit, measured, key, unsure | tied, layout
                )
                refused |= outside | (tied & (place >= k))
            pending, kept = refused, key + 1
    tl.store(cutoffs + rows.number, cutoff, rows.live)
    tl.store(winners + rows.number, winner, rows.live)


@triton.jit
def _race(
    rows: Rows,
    logits: Logits,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    kept: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """The keys of the score and of the logit of the token that scores best among the kept."""
    temperature = get(rows, "temperature")
    left, right = get(rows, "noise_left"), get(rows, "noise_right")
    bounds = tl.div_rn(float_of(maxima) - peak_logit, temperature)
    bounds += summaries(rows, layout.luck, layout)
    bounds = tl.where(asked & (tile_keys(maxima, layout) >= kept), bounds, -INFINITY)
    highest = tl.max(bounds, 1, keep_dims=True)
    leader = tl.full((layout.rows, 1), EVERYTHING, tl.int64)
    leader_key, to_beat = leader, tl.full((layout.rows, 1), _HOPELESS, tl.float32)
    while any_of(highest >= to_beat):
        chosen = bounds >= tl.maximum(highest - _BAND, to_beat)
        listed, start = list_tiles(rows, chosen, layout), 0
        while start < tl.max(listed):
            values, ids = visit(rows, logits, listed, start, layout.raced, layout)
            noise = gumbel(token_bits(left, right, ids.to(tl.uint32)))
            scores, keys = tl.div_rn(values - peak_logit, temperature) + noise, key_of(values, ids)
            runners = tl.where(asked & (keys >= kept), key_of(scores, ids), EVERYTHING)
            best = tl.max(runners, 1, keep_dims=True)
            best_key = tl.max(tl.where(runners == best, keys, EVERYTHING), 1, keep_dims=True)
            leader, leader_key = (
                tl.maximum(best, leader),
                tl.where(best > leader, best_key, leader_key),
            )
            start += layout.raced
        bounds = tl.where(chosen, -INFINITY, bounds)
        highest = tl.max(bounds, 1, keep_dims=True)
        to_beat = tl.maximum(to_beat, value_of(leader))
    return leader, leader_key


@triton.jit
def conclude(
    table: tl.tensor,
    rooms: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    outcomes: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """`outcomes` is [rows, 2]: the token, and whether the row had none left."""
    rows = rows_of(table, rooms, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    token = (tl.load(winners + rows.number, rows.live, 0) & ANY_ID) ^ ANY_ID
    tl.store(outcomes + 2 * rows.number, tl.where(is_sound(peak), token, NO_TOKEN), rows.live)
    tl.store(outcomes + 2 * rows.number + 1, (peak < UNMASKED).to(tl.int64), rows.live)
