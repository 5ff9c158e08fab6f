"""The order of a sampling step, written once for every device and every split of the vocabulary.

Shards exchange a few numbers a row, and all reach the same token.
"""

import numpy as np

from samplepool.sampling import settings as needs
from samplepool.sampling.cpu import reports
from samplepool.sampling.cpu.filters import Filters
from samplepool.sampling.cpu.protocols import StepLogits
from samplepool.sampling.cpu.ranking import Ranking
from samplepool.sampling.outcome import Outcome
from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.results import NO_TOKEN, Logprobs, SampleResult, Survivors
from samplepool.sampling.snapshot import Snapshot

_REPORTS = needs.RAW_LOGPROBS | needs.TEMPERATURE_LOGPROBS | needs.PROCESSED_LOGPROBS
_REPORTS |= needs.SAMPLING_MASK


class Pipeline:
    def __init__(self, device: StepLogits, shards: Collective, step: Snapshot) -> None:
        self._device, self._shards, self._step = device, shards, step
        self._outcome = Outcome(step, shards, device.span)
        self._outcome.observe(lambda some: device.penalized(some).values())
        rows = device.masked(step.masks.allowed)
        self._outcome.process(lambda some: rows.take(some).values(), rows.replace)
        if self._outcome.failures:  # One shard's broken row is broken on all.
            rows.peaks[list(self._outcome.failures), 0] = np.inf
        self._ranking = Ranking.of(rows, shards)
        self._filters = Filters(self._ranking, step)

    def sample(self) -> SampleResult:
        logprobs: dict[int, Logprobs] = {}
        masks: dict[int, Survivors] = {}
        if self._step.needs & _REPORTS:
            # A cutoff that is needed anyway spares the draw its search.
            self._filters.survivors(self._asking(needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK))
            token_ids = self._filters.draw()
            logprobs, masks = self._logprobs(token_ids), self._sampling_masks()
        else:
            token_ids = self._filters.draw()
        return self._outcome.result(token_ids, self._ranking.peak.logit == -np.inf, logprobs, masks)

    def probabilities(self) -> Array:
        """This slice's part of the distribution."""
        ranking = self._ranking
        least, last_id = (
            part[:, None] for part in self._filters.survivors(np.arange(len(ranking)))
        )
        logits, span = ranking.rows.values(), self._device.span
        kept = (logits > least) | (
            (logits == least) & (np.arange(span.start, span.stop) <= last_id)
        )
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        weights = np.where(kept, np.exp(scores.astype(np.float64)), 0)
        total = self._shards.all_gather(weights.sum(1)).sum(0)
        return (weights / np.where(self._filters.sound, total, 1)[:, None]).astype(np.float32)

    def _asking(self, report: int) -> Array:
        rows = self._step.rows_with(report)
        return rows[self._filters.sound[rows]]

    def _logprobs(self, token_ids: Array) -> dict[int, Logprobs]:
        """A row whose raw logits turn out to be broken loses its entry of `token_ids`."""
        found: dict[int, Logprobs] = {}
        counts = self._step.settings["logprobs"]
        for mode in (needs.TEMPERATURE_LOGPROBS, needs.PROCESSED_LOGPROBS):
            if len(rows := self._asking(mode)):
                kept = self._filters.survivors(rows) if mode == needs.PROCESSED_LOGPROBS else None
                part = self._ranking.take(rows)
                measured = reports.logprobs(part, kept, token_ids[rows], counts[rows])
                found.update(zip(rows.tolist(), measured, strict=True))
        if len(rows := self._asking(needs.RAW_LOGPROBS)):
            raw = self._device.raw(rows)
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
