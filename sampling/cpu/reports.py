"""What a request can ask to have reported: logprobs, ranks and the ids that survive the filters."""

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
    """The logprobs of `token_ids` under unfiltered `rows`, with None for a row that is broken."""
    ranking = Ranking.of(rows, shards)
    valid = np.flatnonzero(np.isfinite(ranking.peak.logit))
    found = {}
    if len(valid):
        part = ranking.take(valid)
        measured = logprobs(part, None, token_ids[valid], counts[valid])
        found = dict(zip(valid.tolist(), measured, strict=True))
    return [found.get(row) for row in range(len(ranking))]


def logprobs(
    ranking: Ranking,
    kept: Cutoff | None,
    token_ids: Array,
    counts: Array,
    vocab_size: int | None = None,
) -> list[Logprobs]:
    """The logprobs of `token_ids`, each with `counts` alternatives.

    They are taken under the softmax of the tokens inside `kept`, or of all tokens if that is None.
    A token with no probability ranks last of `vocab_size`, which is needed unless `ranking` is of
    the raw logits: any other leaves out the ids that pad the output layer.
    """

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
    if kept is not None:  # A forced token may lie outside.
        logit[~kept.keeps(logit[:, 0], token_ids)] = -np.inf
    own_ranks = rank_of(logit[:, 0])
    if vocab_size is not None:
        own_ranks[logit[:, 0] == -np.inf] = vocab_size
    chosen = zip(logprob_of(logit)[:, 0].tolist(), own_ranks.tolist(), strict=True)
    most = int(counts.max())
    if most == 0:
        return [
            Logprobs(logprob, rank, top_token_ids=[], top_logprobs=[], top_ranks=[])
            for logprob, rank in chosen
        ]

    last = np.where(counts > 0, ranking.kth_largest(counts), np.inf).astype(np.float32)
    best = ranking.exactly(counts, last)
    ids = ranking.members(best if kept is None else ranking.shorter(best, kept), most)
    logits = ranking.logits_of(ids)
    order = np.arange(len(ids))[:, None], np.argsort(-logits, axis=1, kind="stable")
    ids = ids[order]
    logits = logits[order]
    ranks = tied_ranks(logits, last, rank_of(last))
    return build_logprobs(chosen, ids, logprob_of(logits), ranks, (logits > -np.inf).sum(1))


def survivors(ranking: Ranking, kept: Cutoff) -> list[Survivors]:
    """The ids inside `kept`, or the likeliest MAX_MASK_TOKENS of them."""
    sizes = ranking.count(kept)
    too_many = np.flatnonzero(sizes > MAX_MASK_TOKENS)
    if len(too_many):
        part = ranking.take(too_many)
        counts = np.full(len(too_many), MAX_MASK_TOKENS, np.int32)
        kept = Cutoff(kept.logit.copy(), kept.last_id.copy())
        likeliest = part.exactly(counts, part.kth_largest(counts))
        kept.logit[too_many], kept.last_id[too_many] = likeliest
    ids = ranking.members(kept, min(int(sizes.max()), MAX_MASK_TOKENS))
    return [
        Survivors(row[:size].tolist(), size > MAX_MASK_TOKENS)
        for row, size in zip(ids, sizes.tolist(), strict=True)
    ]
