"""The host's part of a step on any device: users' plugins, and which rows failed and why.

Plugins see whole rows, so the shards gather the logits of the rows that have one. The plugins run
on the first shard. The others learn only that a row failed.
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

Fetch = Callable[[Array], Logits]  # Given row numbers, it copies this shard's slice of them.


class StepOutcome:
    """Runs a step's plugins, collects its failures and builds its result.

    `shards` exchange NumPy arrays, and `span` is this shard's slice. After `observe` and `process`,
    the caller must mark each row in `failures` as broken, so that no shard draws a token for it.
    """

    def __init__(self, snapshot: Snapshot, shards: Collective, span: range) -> None:
        self._snapshot = snapshot
        self._shards = shards
        self._span = span
        self.failures: dict[int, Failure] = dict(snapshot.masks.failures)
        self._observations: dict[int, dict[str, Any]] = {}

    def observe(self, penalized: Fetch) -> None:
        """Run the observers on the logits after penalties."""
        snapshot = self._snapshot
        rows = snapshot.rows_with(OBSERVERS)
        if not len(rows):
            return
        logits = self._whole(penalized(rows))
        listed = rows.tolist()
        if self._shards.rank != 0:
            return
        inputs = [
            snapshot.plugin_input(row, snapshot.histories[row].controls.observers) for row in listed
        ]
        seen, failures = plugins.observe(logits, inputs)
        self.failures = {
            listed[index]: failure for index, failure in failures.items()
        } | self.failures
        self._observations = dict(zip(listed, seen, strict=True))

    def process(self, masked: Fetch, replace: Callable[[Array, Logits], None]) -> None:
        """Run the processors on the logits after masks, and hand their results to `replace`."""
        snapshot = self._snapshot
        rows = snapshot.rows_with(PROCESSORS)
        if not len(rows):
            return
        logits = self._whole(masked(rows))
        listed = rows.tolist()
        if self._shards.rank == 0:
            inputs = []
            for row in listed:
                calls = () if row in self.failures else snapshot.histories[row].controls.processors
                inputs.append(snapshot.plugin_input(row, calls))
            failures = plugins.process(logits, inputs)
            self.failures |= {listed[index]: failure for index, failure in failures.items()}
        replace(rows, self._shards.broadcast(logits)[:, self._span.start : self._span.stop])

    def result(
        self,
        token_ids: Array,
        empty: Array,
        logprobs: dict[int, Logprobs],
        masks: dict[int, Survivors],
    ) -> SampleResult:
        """`empty` marks the rows in which every logit was -inf. Failed rows lose their reports."""
        errors = {}
        for row in (token_ids == NO_TOKEN).nonzero()[0].tolist():
            errors[row] = self.failures.get(row) or (NOTHING_LEFT if empty[row] else NOT_FINITE)
            for report in (logprobs, masks, self._observations):
                report.pop(row, None)
        return SampleResult(
            token_ids=token_ids.astype(np.int64),
            errors=errors,
            logprobs=logprobs,
            sampling_masks=masks,
            observations=self._observations,
        )

    def _whole(self, values: Logits) -> Logits:
        """Join the shards' slices, which may differ in width, into whole rows."""
        if self._shards.size == 1:
            return values
        widths = self._shards.all_gather(np.array([values.shape[1]]))[:, 0]
        padded = np.pad(values, [(0, 0), (0, widths.max() - values.shape[1])])
        slices = zip(self._shards.all_gather(padded), widths, strict=True)
        return np.hstack([part[:, :width] for part, width in slices])
