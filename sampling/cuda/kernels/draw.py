"""The draw: the token whose score plus Gumbel noise is largest.

One program takes a row, and reads only the tiles that could hold the winner.
"""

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
    is_valid,
    key_of,
    value_of,
    with_ties,
)
from samplepool.sampling.cuda.kernels.noise import gumbel, token_bits
from samplepool.sampling.cuda.kernels.nucleus import estimate, measure
from samplepool.sampling.cuda.kernels.rows import (
    LogitsView,
    ProgramRows,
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
_BELOW_ANY_WINNER = tl.constexpr(-4.0)  # The peak always survives, and scores at least -3.2.
_BAND = tl.constexpr(2.0)  # Tiles whose bounds lie this near the best one are read together.


@triton.jit
def draw(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    winners: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Write each row's winner, as the key of its score plus noise, and its cutoff.

    For a row that search.py has not handled, this finds the top-k itself, and applies top-p by
    drawing until the winner lies inside the nucleus. Such a row's cutoff leaves out top-p, and
    keeps all ties with the k-th token.
    """
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    random = rows.live & is_valid(peak) & ~get(rows, "greedy")
    winner = peak
    cutoff = peak
    if any_of(random):
        logits = logits_of(rows, scratch, layout)
        maxima = maxima_of(rows, layout)
        searched = get(rows, "searched")
        top_k_end = get(rows, "top_k_end")
        k = tl.where(random & ~searched, get(rows, "top_k"), 0)
        if any_of(k > 0):
            top_k_end = tl.where(k > 0, kth_largest(rows, logits, maxima, k, layout), top_k_end)
        kept, measured = before_top_p(rows, peak, top_k_end)
        has_top_p = get(rows, "top_p") < 1
        kept = tl.where(searched & has_top_p, tl.maximum(kept, get(rows, "top_p_end")), kept)
        cutoff = tl.where(random, kept, peak)

        # A token's noise is the same in every draw. So a winner among more tokens than the nucleus
        # also wins the nucleus if it lies inside. If it lies outside, so does all that ranks below
        # it, and the next draw is among the tokens above it.
        pending = random & ~get(rows, "forced")
        peak_logit = value_of(peak)
        while any_of(pending):
            leader, key = _best_noisy(rows, logits, maxima, peak_logit, kept, pending, layout)
            winner = tl.where(pending, leader, winner)
            doubtful = pending & ~searched & (key != peak)
            unsure = doubtful & has_top_p
            refused = tl.zeros_like(pending)
            whole = unsure & (measured == UNMASKED)
            if any_of(whole):
                inside, refused = estimate(rows, logits, maxima, peak_logit, key, whole, layout)
                unsure &= ~inside & ~refused
            # With an exact top-k, a winner that ties with the k-th token may rank after it.
            tied = doubtful & ~refused & keeps_exactly_k(rows) & (with_ties(key) == top_k_end)
            if any_of(unsure | tied):
                outside, place = measure(
                    rows, logits, maxima, peak_logit, measured, key, unsure | tied, layout
                )
                refused |= outside | (tied & (place >= k))
            pending = refused
            kept = key + 1
    tl.store(cutoffs + rows.number, cutoff, rows.live)
    tl.store(winners + rows.number, winner, rows.live)


@triton.jit
def _best_noisy(
    rows: ProgramRows,
    logits: LogitsView,
    maxima: tl.tensor,
    peak_logit: tl.tensor,
    kept: tl.tensor,
    asked: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """The best of the `kept` tokens: the key of its score plus noise, and the key of its logit.

    It reads tiles in bands, from the highest bound down, until no bound reaches the best so far.
    """
    temperature = get(rows, "temperature")
    left = get(rows, "noise_left")
    right = get(rows, "noise_right")
    bounds = tl.div_rn(float_of(maxima) - peak_logit, temperature)
    bounds += summaries(rows, layout.score_bounds, layout)
    bounds = tl.where(asked & (tile_keys(maxima, layout) >= kept), bounds, -INFINITY)
    highest = tl.max(bounds, 1, keep_dims=True)
    leader = tl.full((layout.rows, 1), EVERYTHING, tl.int64)
    leader_key = leader
    to_beat = tl.full((layout.rows, 1), _BELOW_ANY_WINNER, tl.float32)
    while any_of(highest >= to_beat):
        chosen = bounds >= tl.maximum(highest - _BAND, to_beat)
        listed = list_tiles(rows, chosen, layout)
        start = 0
        while start < tl.max(listed):
            values, ids = visit(rows, logits, listed, start, layout.visit_tiles, layout)
            noise = gumbel(token_bits(left, right, ids.to(tl.uint32)))
            scores = tl.div_rn(values - peak_logit, temperature) + noise
            keys = key_of(values, ids)
            candidates = tl.where(asked & (keys >= kept), key_of(scores, ids), EVERYTHING)
            best = tl.max(candidates, 1, keep_dims=True)
            best_key = tl.max(tl.where(candidates == best, keys, EVERYTHING), 1, keep_dims=True)
            leader_key = tl.where(best > leader, best_key, leader_key)
            leader = tl.maximum(best, leader)
            start += layout.visit_tiles
        bounds = tl.where(chosen, -INFINITY, bounds)
        highest = tl.max(bounds, 1, keep_dims=True)
        to_beat = tl.maximum(to_beat, value_of(leader))
    return leader, leader_key


@triton.jit
def conclude(
    table: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    outcomes: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Write `outcomes`, which is [rows, 2]: the token, and whether every logit was -inf."""
    rows = rows_of(table, scratch, layout)
    peak = tl.load(peaks + 2 * rows.number, rows.live, 0)
    token = (tl.load(winners + rows.number, rows.live, 0) & ANY_ID) ^ ANY_ID
    token = tl.where(get(rows, "forced"), get(rows, "forced_token").to(tl.int64), token)
    tl.store(outcomes + 2 * rows.number, tl.where(is_valid(peak), token, NO_TOKEN), rows.live)
    tl.store(outcomes + 2 * rows.number + 1, (peak < UNMASKED).to(tl.int64), rows.live)
