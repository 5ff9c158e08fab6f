"""Top-n-sigma, typical-p, epsilon and eta: the filters that adapt to a statistic of the row.

Each needs what the filters before it have left, and typical-p may drop the peak. So a row that has
one is copied, and all its filters in turn mask the copy. It is then drawn from with no filter.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.cpu.filters import Filters, floor_within
from samplepool.sampling.cpu.ranking import Ranking
from samplepool.sampling.cpu.selection import select
from samplepool.sampling.primitives import SPREAD_BITS, UNIT_MASS, Array, Cutoff


def narrowed(ranking: Ranking, rows: Array, settings: NDArray[Any], vocab_size: int) -> Ranking:
    """A ranking like this one, in which `rows` have nothing but their survivors."""
    values = ranking.rows.take(rows).values()
    copy = ranking.rows.take(rows)
    copy.replace(np.arange(len(rows)), values)
    _apply_filters(
        Ranking(copy, ranking.shards, ranking.take(rows).peak), settings[rows], vocab_size
    )
    result = ranking.rows.take(np.arange(len(ranking)))
    result.replace(rows, values)
    return Ranking.of(result, ranking.shards)


def _apply_filters(ranking: Ranking, settings: NDArray[Any], vocab_size: int) -> None:
    """Mask the rows in place."""
    every_row = np.arange(len(ranking))
    if len(rows := np.flatnonzero(settings["top_n_sigma"])):
        gap = -settings["top_n_sigma"][rows] * _standard_deviation(ranking.take(rows))
        ranking = _within(ranking, rows, gap)
    if (
        settings["top_k"].any()
        or settings["top_p"].min() < 1
        or settings["log_min_p"].max() > -np.inf
    ):
        cutoff = Filters(ranking, settings, vocab_size).survivors(every_row)
        ranking = _keep(ranking, every_row, cutoff)
    if len(rows := np.flatnonzero(settings["typical_p"] < 1)):
        ranking = _typical(ranking, rows, settings["typical_p"][rows])
    # A token's probability is its weight over the total, and the entropy is log(total) - mean.
    if len(rows := np.flatnonzero(settings["log_epsilon"] > -np.inf)):
        total, _ = _moments(ranking.take(rows))
        score = settings["log_epsilon"][rows] + np.log(total / UNIT_MASS)
        ranking = _within(ranking, rows, score * settings["temperature"][rows])
    if len(rows := np.flatnonzero(settings["log_eta"] > -np.inf)):
        total, mean = _moments(ranking.take(rows))
        log_eta = settings["log_eta"][rows]
        score = np.minimum(log_eta + np.log(total / UNIT_MASS), log_eta / 2 + mean)
        _within(ranking, rows, score * settings["temperature"][rows])


def _standard_deviation(ranking: Ranking) -> Array:
    """Of the unmasked logits. Their gaps to the peak are summed as integers, in equal steps."""
    lowest, _ = ranking.rows.spread(ranking.peak, np.zeros(len(ranking), np.float32))
    extent = ranking.peak.logit.astype(np.float64) - ranking.shards.all_gather(lowest).min(0)
    _, exponent = np.frexp(extent)
    scales = np.where(extent > 0, np.ldexp(1.0, np.minimum(SPREAD_BITS - exponent, 100)), 1)
    _, sums = ranking.rows.spread(ranking.peak, scales.astype(np.float32))
    count, total, squares = ranking.shards.all_gather(sums).sum(0).T
    return np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / scales


def _moments(ranking: Ranking) -> tuple[Array, Array]:
    """The mass of each row, and the mean of its scores under its distribution."""
    total, weighted = ranking.shards.all_gather(ranking.rows.moments(ranking.peak)).sum(0).T
    return total, -np.log(2) * weighted / total


def _typical(ranking: Ranking, rows: Array, share: Array) -> Ranking:
    """A token's surprise is as far from the entropy as its score is from the mean score."""
    part = ranking.take(rows)
    total, mean = _moments(part)
    centers = (mean * part.rows.temperatures).astype(np.float32)
    target = part.share_of(total, share)
    floor = part.unmasked()
    closeness, _ = select(part.rows, part.shards, part.peak, floor, target, True, centers)
    return _keep(ranking, rows, part.down_to(floor), centers, -closeness)


def _within(ranking: Ranking, rows: Array, gap: Array) -> Ranking:
    """Keep the logits of at least the peak's plus `gap`, and in any case the peak and its ties."""
    floor = floor_within(ranking.peak.logit[rows], np.minimum(gap, 0).astype(np.float32))
    return _keep(ranking, rows, ranking.down_to(floor))


def _keep(
    ranking: Ranking, rows: Array, cutoff: Cutoff, centers: Array = 0, radii: Array = np.inf
) -> Ranking:
    def for_all_rows(values: Array, dtype: type) -> Array:
        spread: Array = np.zeros(len(ranking), dtype)
        spread[rows] = values
        return spread

    ranking.rows.keep(
        ranking.peak,
        Cutoff(for_all_rows(cutoff.logit, np.float32), for_all_rows(cutoff.last_id, np.int32)),
        centers=for_all_rows(centers, np.float32),
        radii=for_all_rows(radii, np.float32),
        active=for_all_rows(True, bool),
    )
    return Ranking.of(ranking.rows, ranking.shards)
