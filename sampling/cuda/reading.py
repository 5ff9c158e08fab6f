"""Turn the shards' reports, which are [shards, rows, columns] on the host, into results."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cuda.layout import CHOSEN, FOUND, LAST_RANK, LISTED, MASS, PEAK, RANK, SIZE
from samplepool.sampling.primitives import ANY_ID, UNIT_MASS
from samplepool.sampling.results import (
    MAX_MASK_TOKENS,
    Logprobs,
    Survivors,
    build_logprobs,
    tied_ranks,
    with_named,
)

Keys = NDArray[np.int64]  # See kernels/keys.py.
_NO_KEY = -0x7F800001 << 32  # Its logit is -inf.


class Named(NamedTuple):
    """The ids of `Snapshot.named_tokens`. The keys and ranks may have more columns."""

    token_ids: NDArray[np.int32]
    keys: Keys
    ranks: Keys


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def logprobs(
    reports: Keys,
    temperatures: NDArray[np.float32],
    vocab_size: int | None = None,
    named: Named | None = None,
) -> list[Logprobs | None]:
    """Each row's logprobs, or None if it is broken.

    A token with no probability ranks last of `vocab_size`, which is needed if a report counts only
    the survivors, or has `named` tokens.
    """
    totals = reports[:, :, :LISTED].sum(0)
    peak = _logits(reports[0, :, PEAK, None])
    log_total = np.log(totals[:, MASS, None] / UNIT_MASS)

    def logprob_of(logits: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.asarray((logits - peak) / temperatures[:, None] - log_total, np.float32)

    own = _logits(reports[0, :, CHOSEN, None])
    own_ranks = totals[:, RANK]
    if vocab_size is not None:
        own_ranks[own[:, 0] == -np.inf] = vocab_size
    chosen = zip(logprob_of(own)[:, 0].tolist(), own_ranks.tolist(), strict=True)
    keys = np.sort(_listed(reports))[:, ::-1]
    sizes = totals[:, FOUND]
    keys = keys[:, : sizes.max()]
    logits = _logits(keys)
    last = logits.min(1, where=logits > -np.inf, initial=np.inf)
    ranks = tied_ranks(logits, last, totals[:, LAST_RANK])
    found = build_logprobs(chosen, _ids(keys), logprob_of(logits), ranks, sizes)
    if named is not None and vocab_size is not None:
        most = named.token_ids.shape[1]
        values = logprob_of(_logits(named.keys[:, :most]))
        rows = zip(found, named.token_ids, values, named.ranks[:, :most], strict=True)
        found = [with_named(*row, vocab_size) for row in rows]
    finite = np.isfinite(peak[:, 0])
    return [row if valid else None for row, valid in zip(found, finite, strict=True)]


def survivors(reports: Keys) -> list[Survivors]:
    ids = np.sort(_ids(_listed(reports)))
    sizes = reports[:, :, SIZE].sum(0).tolist()
    return [
        Survivors(row[: min(size, MAX_MASK_TOKENS)].tolist(), size > MAX_MASK_TOKENS)
        for row, size in zip(ids, sizes, strict=True)
    ]


def _listed(reports: Keys) -> Keys:
    """[rows, any]: all shards' keys, padded with one that ranks last and has the highest id."""
    found = reports[:, :, FOUND, None]
    keys = reports[:, :, LISTED : LISTED + found.max()]
    return np.concatenate(np.where(np.arange(keys.shape[2]) < found, keys, _NO_KEY), 1)


def _ids(keys: Keys) -> Keys:
    return (keys & ANY_ID) ^ ANY_ID


def _logits(keys: Keys) -> NDArray[Any]:
    order = (keys >> 32).astype(np.int32)
    return (order ^ ((order >> 31) & 0x7FFFFFFF)).view(np.float32)
