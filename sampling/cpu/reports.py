"""What a request can ask to be told of a distribution: logprobs, ranks and the surviving ids."""

import numpy as np

from samplepool.sampling.cpu.protocols import SliceRows
from samplepool.sampling.cpu.ranking import Ranking
from samplepool.sampling.primitives import UNIT_MASS, Array, Collective, Cutoff
from samplepool.sampling.results import (
    MAX_MASK_TOKENS,
    Logprobs,
    Survivors,
    build_logprobs,
    tied_ranks,
)


def raw_logprobs(
    rows: SliceRows, shards: Collective, token_ids: Array, counts: Array
) -> list[Logprobs | None]:
    """None for a row that is broken."""
    ranking = Ranking.of(rows, shards)
    sound = np.flatnonzero(np.isfinite(ranking.peak.logit))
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

    def rank_of(logit: Array) -> Array:
        reaching = ranking.down_to(logit)
        return ranking.count(reaching if kept is None else ranking.shorter(reaching, kept))

    def logprob_of(logits: Array) -> Array:
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        return (scores - np.log(total / UNIT_MASS)[:, None]).astype(np.float32)

    if kept is None:
        total, _ = ranking.masses(ranking.unmasked(), ranking.down_to(ranking.peak.logit))
    else:
        _, total = ranking.masses(kept.logit, kept)
    logit = ranking.logits_of(token_ids[:, None])
    chosen = zip(logprob_of(logit)[:, 0].tolist(), rank_of(logit[:, 0]).tolist(), strict=True)
    if not (most := int(counts.max())):
        return [Logprobs(logprob, rank, [], [], []) for logprob, rank in chosen]

    last = np.where(counts > 0, ranking.kth_largest(counts), np.inf).astype(np.float32)
    best = ranking.exactly(counts, last)
    ids = ranking.members(best if kept is None else ranking.shorter(best, kept), most)
    logits = ranking.logits_of(ids)
    order = np.arange(len(ids))[:, None], np.argsort(-logits, axis=1, kind="stable")
    ids, logits = ids[order], logits[order]
    ranks = tied_ranks(logits, last, rank_of(last))
    return build_logprobs(chosen, ids, logprob_of(logits), ranks, (logits > -np.inf).sum(1))


def survivors(ranking: Ranking, kept: Cutoff) -> list[Survivors]:
    sizes = ranking.count(kept)
    if len(crowded := np.flatnonzero(sizes > MAX_MASK_TOKENS)):
        part, counts = ranking.take(crowded), np.full(len(crowded), MAX_MASK_TOKENS, np.int32)
        kept = Cutoff(kept.logit.copy(), kept.last_id.copy())
        kept.logit[crowded], kept.last_id[crowded] = part.exactly(counts, part.kth_largest(counts))
    ids = ranking.members(kept, min(int(sizes.max()), MAX_MASK_TOKENS))
    return [
        Survivors(row[:size].tolist(), size > MAX_MASK_TOKENS)
        for row, size in zip(ids, sizes.tolist(), strict=True)
    ]
