"""What a request can ask to have reported: logprobs, ranks and the ids that survive the filters."""

from typing import NamedTuple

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
    with_named,
)


class Asked(NamedTuple):
    """Which logprobs each row wants."""

    token_ids: Array
    counts: Array  # How many of the likeliest tokens to list.
    named: Array | None = None  # As `Snapshot.named_tokens` gives them.
    # The rank of a token with no probability. Only raw logits with no named token can do without
    # it: any others leave out the ids that pad the output layer.
    vocab_size: int | None = None

    def take(self, rows: Array) -> "Asked":
        named = None if self.named is None else self.named[rows]
        return Asked(self.token_ids[rows], self.counts[rows], named, self.vocab_size)


def raw_logprobs(rows: SliceRows, shards: Collective, asked: Asked) -> list[Logprobs | None]:
    """The logprobs under unfiltered `rows`, with None for a row that is broken."""
    ranking = Ranking.of(rows, shards)
    valid = np.flatnonzero(np.isfinite(ranking.peak.logit))
    found = {}
    if len(valid):
        measured = logprobs(ranking.take(valid), asked.take(valid))
        found = dict(zip(valid.tolist(), measured, strict=True))
    return [found.get(row) for row in range(len(ranking))]


def logprobs(
    ranking: Ranking, asked: Asked, kept: Cutoff | None = None, known_mass: Array = None
) -> list[Logprobs]:
    """The logprobs under the softmax of the tokens inside `kept`, by default of all tokens.

    `known_mass` goes with `kept`. It is the mass inside, or 0 where the caller does not know it.
    """
    token_ids, counts, named, vocab_size = asked

    def logits_of(token_ids: Array) -> Array:
        logits = ranking.logits_of(token_ids)
        if kept is not None:  # A forced or named token may lie outside.
            logits[~kept.keeps(logits.T, token_ids.T).T] = -np.inf
        return logits

    def rank_of(logit: Array) -> Array:
        reaching = ranking.down_to(logit)
        return ranking.count(reaching if kept is None else ranking.shorter(reaching, kept))

    def logprob_of(logits: Array) -> Array:
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        return (scores - np.log(total / UNIT_MASS)[:, None]).astype(np.float32)

    if kept is None:
        total, _ = ranking.masses(ranking.unmasked(), ranking.down_to(ranking.peak.logit))
    else:
        total = known_mass
        if not total.all():
            total = np.where(total, total, ranking.masses(kept.logit, kept, total == 0)[1])
    logit = logits_of(token_ids[:, None])
    own_ranks = rank_of(logit[:, 0])
    if vocab_size is not None:
        own_ranks[logit[:, 0] == -np.inf] = vocab_size
    chosen = zip(logprob_of(logit)[:, 0].tolist(), own_ranks.tolist(), strict=True)
    if most := int(counts.max()):
        last = np.where(counts > 0, ranking.kth_largest(counts), np.inf).astype(np.float32)
        best = ranking.exactly(counts, last)
        ids = ranking.members(best if kept is None else ranking.shorter(best, kept), most)
        logits = ranking.logits_of(ids)
        order = np.arange(len(ids))[:, None], np.argsort(-logits, axis=1, kind="stable")
        ids = ids[order]
        logits = logits[order]
        ranks = tied_ranks(logits, last, rank_of(last))
        found = build_logprobs(chosen, ids, logprob_of(logits), ranks, (logits > -np.inf).sum(1))
    else:
        found = [
            Logprobs(logprob, rank, top_token_ids=[], top_logprobs=[], top_ranks=[])
            for logprob, rank in chosen
        ]
    if named is None or vocab_size is None:
        return found

    logits = logits_of(named)
    # An impossible token's rank is known, and nothing is read to count down to +inf.
    floors = np.where(logits > -np.inf, logits, np.float32(np.inf))
    ranks = np.column_stack([rank_of(column) for column in floors.T])
    rows = zip(found, named, logprob_of(logits), ranks, strict=True)
    return [with_named(*row, vocab_size) for row in rows]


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
