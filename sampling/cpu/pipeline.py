"""The order of a sampling step on the CPU, for any split of the vocabulary.

Shards exchange a few numbers a row, and all reach the same token.
"""

import numpy as np

from samplepool.sampling import settings as needs
from samplepool.sampling.cpu import reports
from samplepool.sampling.cpu.filters import Filters
from samplepool.sampling.cpu.protocols import StepLogits
from samplepool.sampling.cpu.ranking import Ranking
from samplepool.sampling.outcome import StepOutcome
from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.results import NO_TOKEN, Logprobs, SampleResult, Survivors
from samplepool.sampling.snapshot import Snapshot

_REPORTS = needs.ANY_LOGPROBS | needs.SAMPLING_MASK


class CpuPipeline:
    """One step. Making it applies bias, penalties, masks and plugins, and `sample` then draws."""

    def __init__(self, logits: StepLogits, shards: Collective, snapshot: Snapshot) -> None:
        self._logits = logits
        self._shards = shards
        self._snapshot = snapshot
        self._outcome = StepOutcome(snapshot, shards, logits.span)
        self._outcome.observe(lambda some: logits.penalized(some).values())
        rows = logits.masked(snapshot.masks.allowed)
        self._outcome.process(lambda some: rows.take(some).values(), rows.replace)
        if self._outcome.failures:  # A peak of +inf wins the exchange, so all shards fail it.
            rows.peaks[list(self._outcome.failures), 0] = np.inf
        self._ranking = Ranking.of(rows, shards)
        self._filters = Filters(self._ranking, snapshot)

    def sample(self) -> SampleResult:
        logprobs: dict[int, Logprobs] = {}
        masks: dict[int, Survivors] = {}
        if self._snapshot.needs & _REPORTS:
            # These reports need the exact cutoff. Finding it first spares the draw its retries.
            self._filters.survivors(self._asking(needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK))
            token_ids = self._filters.draw()
            logprobs = self._logprobs(token_ids)
            masks = self._sampling_masks()
        else:
            token_ids = self._filters.draw()
        empty = self._ranking.peak.logit == -np.inf
        return self._outcome.result(token_ids, empty, logprobs, masks)

    def probabilities(self) -> Array:
        """This slice's part of the distribution."""
        ranking = self._ranking
        cutoff = self._filters.survivors(np.arange(len(ranking)))
        least = cutoff.logit[:, None]
        last_id = cutoff.last_id[:, None]
        logits = ranking.rows.values()
        span = self._logits.span
        kept_ties = (logits == least) & (np.arange(span.start, span.stop) <= last_id)
        kept = (logits > least) | kept_ties
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        weights = np.where(kept, np.exp(scores.astype(np.float64)), 0)
        total = self._shards.all_gather(weights.sum(1)).sum(0)
        return (weights / np.where(self._filters.valid, total, 1)[:, None]).astype(np.float32)

    def _asking(self, report: int) -> Array:
        """The valid rows that have any of the `needs` bits in `report`."""
        rows = self._snapshot.rows_with(report)
        return rows[self._filters.valid[rows]]

    def _logprobs(self, token_ids: Array) -> dict[int, Logprobs]:
        """A mask can hide broken raw logits from the draw. Such a row's token becomes NO_TOKEN."""
        found: dict[int, Logprobs] = {}
        counts = self._snapshot.settings["logprobs"]
        vocab_size = self._snapshot.batch.vocab_size
        for mode in (needs.TEMPERATURE_LOGPROBS, needs.PROCESSED_LOGPROBS):
            if len(rows := self._asking(mode)):
                kept = self._filters.survivors(rows) if mode == needs.PROCESSED_LOGPROBS else None
                part = self._ranking.take(rows)
                measured = reports.logprobs(part, kept, token_ids[rows], counts[rows], vocab_size)
                found.update(zip(rows.tolist(), measured, strict=True))
        if len(rows := self._asking(needs.RAW_LOGPROBS)):
            raw = self._logits.raw(rows)
            scored = reports.raw_logprobs(raw, self._shards, token_ids[rows], counts[rows])
            for row, logprobs in zip(rows.tolist(), scored, strict=True):
                if logprobs is None:
                    token_ids[row] = NO_TOKEN
                else:
                    found[row] = logprobs
        return found

    def _sampling_masks(self) -> dict[int, Survivors]:
        if not len(rows := self._asking(needs.SAMPLING_MASK)):
            return {}
        masks = reports.survivors(self._ranking.take(rows), self._filters.survivors(rows))
        return dict(zip(rows.tolist(), masks, strict=True))
