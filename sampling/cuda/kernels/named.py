"""The logits and ranks of the tokens that a row names in `logprob_token_ids`.

Both kernels follow a report of logprobs, and use its table, peaks and tile maxima.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling import results
from samplepool.sampling.cuda.kernels.keys import EVERYTHING, key_of, with_ties
from samplepool.sampling.cuda.kernels.rows import ProgramRows, get, logits_of, read_from, rows_of
from samplepool.sampling.cuda.kernels.scan import key_of_token

_MOST = tl.constexpr(results.MAX_NAMED_TOKENS)


@triton.jit
def find_named(
    table: tl.tensor,
    scratch: tl.tensor,
    cutoffs: tl.tensor,
    token_ids: tl.tensor,
    keys: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Write the key of each named token, or EVERYTHING if it is in another slice or is not kept."""
    rows = rows_of(table, scratch, layout)
    logits = logits_of(rows, scratch, layout)
    count = get(rows, "named")
    kept = _kept(rows, cutoffs)
    column = tl.program_id(1)
    while column < tl.max(count):
        place = rows.number * _MOST + column
        key = key_of_token(logits, tl.load(token_ids + place, column < count, -1), layout)
        tl.store(keys + place, tl.where(key >= kept, key, EVERYTHING), column < count)
        column += tl.num_programs(1)


@triton.jit
def rank_named(
    table: tl.tensor,
    scratch: tl.tensor,
    cutoffs: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Add to each named token's rank the tokens of one block that are at least as likely."""
    rows = rows_of(table, scratch, layout)
    count = get(rows, "named")
    if tl.max(count) > 0:
        first = tl.program_id(1) * layout.sweep_tiles
        logits = logits_of(rows, scratch, layout)
        values, ids = read_from(logits, first, layout.sweep_tiles, count > 0, layout)
        own_keys = key_of(values, ids)
        kept = _kept(rows, cutoffs)
        column = 0
        while column < tl.max(count):
            place = rows.number * _MOST + column
            least = tl.maximum(with_ties(tl.load(keys + place, column < count, 0)), kept)
            reaching = tl.sum((own_keys >= least).to(tl.int32), 1, keep_dims=True)
            tl.atomic_add(ranks + place, reaching.to(tl.int64), column < count, "relaxed")
            column += 1


@triton.jit
def _kept(rows: ProgramRows, cutoffs: tl.tensor) -> tl.tensor:
    survivors_only = get(rows, "survivors_only")
    cutoff = tl.load(cutoffs + get(rows, "source"), survivors_only, 0)
    return tl.where(survivors_only, cutoff, EVERYTHING)
