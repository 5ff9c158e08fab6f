"""The order of a sampling step on the CPU, for any split of the vocabulary.

Shards exchange a few numbers a row, and all reach the same token.
"""

import numpy as np

from samplepool.sampling import settings as needs
from samplepool.sampling.cpu import adaptive, reports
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
        self._unfiltered = Ranking.of(rows, shards)
        self._ranking = self._unfiltered
        settings = snapshot.settings
        vocab_size = snapshot.batch.vocab_size
        if len(some := snapshot.rows_with(needs.ADAPTIVE)):
            some = some[np.isfinite(self._unfiltered.peak.logit[some])]
        if len(some):
            self._ranking = adaptive.narrowed(self._unfiltered, some, settings, vocab_size)
            settings = needs.without_filters(settings, some)
        self._filters = Filters(self._ranking, settings, vocab_size)

    def sample(self) -> SampleResult:
        logprobs: dict[int, Logprobs] = {}
        masks: dict[int, Survivors] = {}
        if self._snapshot.needs & _REPORTS:
            # These reports need the exact cutoff. Finding it first spares the draw its retries.
            self._filters.survivors(self._asking(needs.PROCESSED_LOGPROBS | needs.SAMPLING_MASK))
            token_ids = self._filters.draw(self._snapshot.forced)
            logprobs = self._logprobs(token_ids)
            masks = self._sampling_masks()
        else:
            token_ids = self._filters.draw(self._snapshot.forced)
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
        snapshot = self._snapshot

        def asked_by(rows: Array) -> reports.Asked:
            return reports.Asked(
                token_ids=token_ids[rows],
                counts=snapshot.settings["logprobs"][rows],
                named=snapshot.named_tokens(rows),
                vocab_size=snapshot.batch.vocab_size,
            )

        if len(rows := self._asking(needs.TEMPERATURE_LOGPROBS)):
            measured = reports.logprobs(self._unfiltered.take(rows), asked_by(rows))
            found.update(zip(rows.tolist(), measured, strict=True))
        if len(rows := self._asking(needs.PROCESSED_LOGPROBS)):
            kept = self._filters.survivors(rows)
            mass = self._filters.known_mass[rows]
            measured = reports.logprobs(self._ranking.take(rows), asked_by(rows), kept, mass)
            found.update(zip(rows.tolist(), measured, strict=True))
        if len(rows := self._asking(needs.RAW_LOGPROBS)):
            scored = reports.raw_logprobs(self._logits.raw(rows), self._shards, asked_by(rows))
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
