"""The order of a sampling step, written once for every device and every split of the vocabulary.

Shards exchange a few numbers a row, and all reach the same token. Only rows with a processor or an
observer are put together. Those run on the first shard; the others learn only that a row failed.
"""

from typing import Any

import numpy as np

from samplepool.sampling import plugins, reports
from samplepool.sampling import settings as needs
from samplepool.sampling.filters import Filters
from samplepool.sampling.primitives import Array, Collective, Device, Rows
from samplepool.sampling.ranking import Ranking
from samplepool.sampling.results import (
    NO_TOKEN,
    NOT_FINITE,
    NOTHING_LEFT,
    Failure,
    Logprobs,
    SampleResult,
    Survivors,
)
from samplepool.sampling.snapshot import Snapshot

_REPORTS = needs.RAW_LOGPROBS | needs.TEMPERATURE_LOGPROBS | needs.PROCESSED_LOGPROBS
_REPORTS |= needs.SAMPLING_MASK


class Pipeline:
    def __init__(self, device: Device, shards: Collective, step: Snapshot) -> None:
        self._device, self._shards, self._step = device, shards, step
        self._failures: dict[int, Failure] = dict(step.masks.failures)
        self._observations = self._observe()
        rows = device.masked(step.masks.allowed)
        self._process(rows)
        if self._failures:  # One shard's broken row is broken on all.
            rows.peaks[list(self._failures), 0] = np.inf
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

        errors = {}
        for row in (token_ids == NO_TOKEN).nonzero()[0].tolist():
            empty = self._ranking.peak.logit[row] == -np.inf
            errors[row] = self._failures.get(row) or (NOTHING_LEFT if empty else NOT_FINITE)
            masks.pop(row, None)
            self._observations.pop(row, None)
        return SampleResult(token_ids.astype(np.int64), errors, logprobs, masks, self._observations)

    def probabilities(self) -> Array:
        """This slice's part of the distribution."""
        ranking, xp = self._ranking, self._ranking.xp
        least, last_id = (
            part[:, None] for part in self._filters.survivors(xp.arange(len(ranking)))
        )
        logits, span = ranking.rows.values(), self._device.span
        kept = (logits > least) | (
            (logits == least) & (xp.arange(span.start, span.stop) <= last_id)
        )
        scores = (logits - ranking.peak.logit[:, None]) / ranking.rows.temperatures[:, None]
        weights = xp.where(kept, xp.exp(scores.astype(xp.float64)), 0)
        total = self._shards.all_gather(weights.sum(1)).sum(0)
        return (weights / xp.where(self._filters.sound, total, 1)[:, None]).astype(xp.float32)

    def _observe(self) -> dict[int, dict[str, Any]]:
        step, rows = self._step, self._step.rows_with(needs.OBSERVERS)
        if not len(rows):
            return {}
        logits, listed = self._whole(self._device.penalized(rows)), rows.tolist()
        if self._shards.rank:
            return {}
        subjects = [step.subject(row, step.histories[row].controls.observers) for row in listed]
        seen, failures = plugins.observe(logits, subjects)
        self._failures = {listed[at]: why for at, why in failures.items()} | self._failures
        return dict(zip(listed, seen, strict=True))

    def _process(self, masked: Rows) -> None:
        step, rows = self._step, self._step.rows_with(needs.PROCESSORS)
        if not len(rows):
            return
        logits, listed = self._whole(masked.take(rows)), rows.tolist()
        if not self._shards.rank:
            calls = {row: step.histories[row].controls.processors for row in listed}
            subjects = [step.subject(r, () if r in self._failures else calls[r]) for r in listed]
            failures = plugins.process(logits, subjects)
            self._failures |= {listed[at]: why for at, why in failures.items()}
        span = self._device.span
        masked.replace(rows, self._shards.broadcast(logits)[:, span.start : span.stop])

    def _whole(self, rows: Rows) -> Array:
        values = rows.values()
        if self._shards.size == 1:
            return values
        widths = self._shards.all_gather(np.array([values.shape[1]]))[:, 0]
        padded = np.pad(values, [(0, 0), (0, widths.max() - values.shape[1])])
        slices = zip(self._shards.all_gather(padded), widths, strict=True)
        return np.hstack([part[:, :width] for part, width in slices])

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
