"""The host's part of a step on any device: users' plugins, and which rows failed and why.

Only rows with a processor or an observer are put together. Those run on the first shard; the
others learn only that a row failed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from samplepool.sampling import plugins
from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.results import (
    NO_TOKEN,
    NOT_FINITE,
    NOTHING_LEFT,
    Failure,
    Logits,
    Logprobs,
    SampleResult,
    Survivors,
)
from samplepool.sampling.settings import OBSERVERS, PROCESSORS
from samplepool.sampling.snapshot import Snapshot

Fetch = Callable[[Array], Logits]  # Gives a copy of this slice of some rows.


class Outcome:
    """`shards` exchange NumPy arrays. The device has to break each row in `failures`."""

    def __init__(self, step: Snapshot, shards: Collective, span: range) -> None:
        self._step, self._shards, self._span = step, shards, span
        self.failures: dict[int, Failure] = dict(step.masks.failures)
        self._observations: dict[int, dict[str, Any]] = {}

    def observe(self, penalized: Fetch) -> None:
        step, rows = self._step, self._step.rows_with(OBSERVERS)
        if not len(rows):
            return
        logits, listed = self._whole(penalized(rows)), rows.tolist()
        if self._shards.rank:
            return
        subjects = [step.subject(row, step.histories[row].controls.observers) for row in listed]
        seen, failures = plugins.observe(logits, subjects)
        self.failures = {listed[at]: why for at, why in failures.items()} | self.failures
        self._observations = dict(zip(listed, seen, strict=True))

    def process(self, masked: Fetch, replace: Callable[[Array, Logits], None]) -> None:
        step, rows = self._step, self._step.rows_with(PROCESSORS)
        if not len(rows):
            return
        logits, listed = self._whole(masked(rows)), rows.tolist()
        if not self._shards.rank:
            calls = {row: step.histories[row].controls.processors for row in listed}
            subjects = [step.subject(r, () if r in self.failures else calls[r]) for r in listed]
            failures = plugins.process(logits, subjects)
            self.failures |= {listed[at]: why for at, why in failures.items()}
        replace(rows, self._shards.broadcast(logits)[:, self._span.start : self._span.stop])

    def result(
        self,
        token_ids: Array,
        empty: Array,
        logprobs: dict[int, Logprobs],
        masks: dict[int, Survivors],
    ) -> SampleResult:
        """`empty` is set for the rows in which every logit was -inf."""
        errors = {}
        for row in (token_ids == NO_TOKEN).nonzero()[0].tolist():
            errors[row] = self.failures.get(row) or (NOTHING_LEFT if empty[row] else NOT_FINITE)
            for told in (logprobs, masks, self._observations):
                told.pop(row, None)
        return SampleResult(token_ids.astype(np.int64), errors, logprobs, masks, self._observations)

    def _whole(self, values: Logits) -> Logits:
        if self._shards.size == 1:
            return values
        widths = self._shards.all_gather(np.array([values.shape[1]]))[:, 0]
        padded = np.pad(values, [(0, 0), (0, widths.max() - values.shape[1])])
        slices = zip(self._shards.all_gather(padded), widths, strict=True)
        return np.hstack([part[:, :width] for part, width in slices])
