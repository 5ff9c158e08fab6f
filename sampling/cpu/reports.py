"""What a request can ask to be told of a distribution: logprobs, ranks and the surviving ids."""

from collections.abc import Iterable

import numpy as np

from samplepool.sampling.cpu.ranking import UNIT_MASS, Ranking
from samplepool.sampling.primitives import Array, Collective, Cutoff, Rows
from samplepool.sampling.results import MAX_MASK_TOKENS, Logprobs, Survivors


def raw_logprobs(
    rows: Rows, shards: Collective, token_ids: Array, counts: Array
) -> list[Logprobs | None]:
    """None for a row that is broken."""
    ranking = Ranking.of(rows, shards)
    sound = rows.xp.flatnonzero(rows.xp.isfinite(ranking.peak.logit))
    found = {}
    if len(sound):
        part = ranking.take(sound)
        measured = logprobs(part, None, token_ids[sound], counts[sound])
        found = dict(zip(sound.tolist(), measured, strict=True))
    return [found.get(row) for row in range(len(ranking))]


def logprobs(
    ranking: Ranking, kept: Cutoff | None, token_ids: Array, counts: Array
) -> list[Logprobs]:
    """Under the softmax of the tokens `kept`, by default all, with `counts` alternatives."""
    xp = ranking.xp

    def rank_of(logit: Array) -> Array:
        reaching = ranking.down_to(logit)
        return ranking.count(reaching if kept is None else ranking.shorter(reaching, kept))

    def logprob_of(logits: Array) -> Array:
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        return (scores - xp.log(total / UNIT_MASS)[:, None]).astype(xp.float32)

    if kept is None:
        total, _ = ranking.masses(ranking.unmasked(), ranking.down_to(ranking.peak.logit))
    else:
        _, total = ranking.masses(kept.logit, kept)
    logit = ranking.logits_of(token_ids[:, None])
    chosen = zip(logprob_of(logit)[:, 0].tolist(), rank_of(logit[:, 0]).tolist(), strict=True)
    if not (most := int(counts.max())):
        return [Logprobs(logprob, rank, [], [], []) for logprob, rank in chosen]

    last = xp.where(counts > 0, ranking.kth_largest(counts), xp.inf).astype(xp.float32)
    best = ranking.exactly(counts, last)
    ids = ranking.members(best if kept is None else ranking.shorter(best, kept), most)
    logits = ranking.logits_of(ids)
    order = xp.arange(len(ids))[:, None], xp.argsort(-logits, axis=1, kind="stable")
    ids, logits = ids[order], logits[order]
    ranks = tied_ranks(logits, last, rank_of(last))
    return listed(chosen, ids, logprob_of(logits), ranks, (logits > -xp.inf).sum(1))


def tied_ranks(logits: Array, last: Array, last_rank: Array) -> Array:
    """The ranks of each row's falling `logits`. Those equal to `last` may go on past the end."""
    most = logits.shape[1]
    ranks = np.tile(np.arange(1, most + 1), (len(logits), 1))
    ranks[:, :-1][logits[:, :-1] == logits[:, 1:]] = most  # Ties share the rank of their last.
    ranks = np.minimum.accumulate(ranks[:, ::-1], axis=1)[:, ::-1]
    return np.where(logits == last[:, None], last_rank[:, None], ranks)


def listed(
    chosen: Iterable[tuple[float, int]], ids: Array, values: Array, ranks: Array, sizes: Array
) -> list[Logprobs]:
    """Each row's own logprob and rank, with the first `sizes` of its alternatives."""
    tables = ids.tolist(), values.tolist(), ranks.tolist()
    return [
        Logprobs(logprob, rank, top_ids[:size], top_logprobs[:size], top_ranks[:size])
        for (logprob, rank), size, top_ids, top_logprobs, top_ranks in zip(
            chosen, sizes.tolist(), *tables, strict=True
        )
    ]


def survivors(ranking: Ranking, kept: Cutoff) -> list[Survivors]:
    xp, sizes = ranking.xp, ranking.count(kept)
    if len(crowded := xp.flatnonzero(sizes > MAX_MASK_TOKENS)):
        part, counts = ranking.take(crowded), xp.full(len(crowded), MAX_MASK_TOKENS, xp.int32)
        kept = Cutoff(kept.logit.copy(), kept.last_id.copy())
        kept.logit[crowded], kept.last_id[crowded] = part.exactly(counts, part.kth_largest(counts))
    ids = ranking.members(kept, min(int(sizes.max()), MAX_MASK_TOKENS))
    return [
        Survivors(row[:size].tolist(), size > MAX_MASK_TOKENS)
        for row, size in zip(ids, sizes.tolist(), strict=True)
    ]
