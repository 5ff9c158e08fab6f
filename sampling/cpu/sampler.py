"""The sampler that runs the shared logic over the CPU's kernels."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from samplepool.sampling.controls import Controls
from samplepool.sampling.cpu.kernels.edits import EDITS
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table
from samplepool.sampling.cpu.pipeline import Pipeline
from samplepool.sampling.cpu.reports import raw_logprobs
from samplepool.sampling.cpu.rows import CpuRows
from samplepool.sampling.cpu.seen import SeenTokens
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.primitives import ANY_ID, Bitmask, Collective, Unsplit
from samplepool.sampling.results import Logits, Logprobs, SampleResult
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.settings import BIAS, RAW_LOGPROBS
from samplepool.sampling.snapshot import Snapshot, SourceBatch

_QUIETLY = np.errstate(over="ignore", invalid="ignore", divide="ignore")
# Addresses are slow to ask for. Kept on the controls, they would be copied and go stale.
_BIASES: WeakKeyDictionary[Controls, tuple[int, int, int]] = WeakKeyDictionary()


class CpuSampler(Sampler):
    """Samples from the ids in `span`, by default all. `shards` hold the other slices.

    With `owns_logits` it may write into them, which spares copying the rows that it edits.
    """

    def __init__(
        self,
        team: Team,
        span: range | None = None,
        shards: Collective | None = None,
        owns_logits: bool = False,
    ) -> None:
        self._owns_logits = owns_logits
        self._team = team
        self._span = span
        self._shards = shards or Unsplit()
        self._seen: WeakKeyDictionary[SourceBatch, SeenTokens] = WeakKeyDictionary()
        self._copies = np.empty((0, 0), np.float32)
        self._lock = threading.Lock()  # The two members above serve one call at a time.

    @classmethod
    def of_slice(cls, span: range, shards: Collective) -> Self:
        """For a `SplitSampler`, which already has a thread for each slice."""
        return cls(Team(1), span, shards)

    def _width(self, step: Snapshot) -> int:
        return step.batch.vocab_size if self._span is None else len(self._span)

    def _id_limit(self, logits: Logits) -> int:
        return super()._id_limit(logits) if self._span is None else ANY_ID

    @_QUIETLY
    def _sample(self, logits: Logits, step: Snapshot) -> SampleResult:
        with self._lock:
            return self._pipeline(logits, step).sample()

    @_QUIETLY
    def _probabilities(self, logits: Logits, step: Snapshot) -> Logits:
        with self._lock:
            probabilities: Logits = self._pipeline(logits, step).probabilities()
        return probabilities

    @_QUIETLY
    def _score(self, logits: Logits, token_ids: Table, counts: Table) -> list[Logprobs | None]:
        span = self._span_of(logits)
        rows = CpuRows.unedited(self._team, span, len(span), logits).scan()
        return raw_logprobs(rows, self._shards, token_ids, counts)

    def _span_of(self, logits: Logits) -> range:
        return range(logits.shape[1]) if self._span is None else self._span

    def _pipeline(self, logits: Logits, step: Snapshot) -> Pipeline:
        span = self._span_of(logits)
        seen = self._seen.get(step.batch) or self._seen.setdefault(step.batch, SeenTokens(span))
        seen.catch_up(step)
        if len(self._copies) < len(step) or self._copies.shape[1] < len(span) + BLOCK:
            # Only the pages of edited rows are ever touched.
            self._copies = np.empty((len(step), (len(span) // BLOCK + 2) * BLOCK), np.float32)
        device = CpuStepLogits(
            self._team, span, logits, step, seen, self._copies, self._owns_logits
        )
        return Pipeline(device, self._shards, step)


@dataclass
class CpuStepLogits:
    """See `primitives.Device`. The rows of `penalized` last until `masked` is called."""

    team: Team
    span: range
    logits: Logits
    step: Snapshot
    seen: SeenTokens
    copies: Logits
    owns_logits: bool

    def raw(self, rows: Table) -> CpuRows:
        return CpuRows.unedited(self.team, self.span, len(self.span), self.logits).take(rows).scan()

    def penalized(self, rows: Table) -> CpuRows:
        edits, _drafts = self._edits({})
        edits["biases"] *= ~self.step.settings["bias_last"]
        part = self._rows(len(self.span)).take(rows)
        return part.scan(edits[rows], self.step.slots[rows], self.seen, self.copies)

    def masked(self, masks: Mapping[int, Bitmask]) -> CpuRows:
        edits, _drafts = self._edits(masks)
        if self.owns_logits:
            edits["in_place"] = self.step.settings["needs"] & RAW_LOGPROBS == 0
        drawable = len(range(self.span.start, min(self.span.stop, self.step.batch.token_limit)))
        return self._rows(drawable).scan(edits, self.step.slots, self.seen, self.copies)

    def _rows(self, width: int) -> CpuRows:
        step = self.step
        return CpuRows.over(self.team, self.span, width, self.logits, step.settings, step.positions)

    def _edits(self, masks: Mapping[int, Bitmask]) -> tuple[Table, list[Table]]:
        """The table, and arrays that it points into, which must outlive the scan."""
        step, edits, drafts = self.step, np.zeros(len(self.step), EDITS), []
        if masks:
            edits["mask"][list(masks)] = [mask.ctypes.data for mask in masks.values()]
        if len(rows := step.rows_with(BIAS)):
            biases = np.array([_bias_of(step.histories[row].controls) for row in rows.tolist()])
            edits["bias_ids"][rows], edits["bias_values"][rows], edits["biases"][rows] = biases.T
        for row, tokens in step.drafts.items():
            drafts.append(np.array([*tokens, *tokens], np.int32))  # Half is the kernel's room.
            edits["drafts"][row], edits["depth"][row] = drafts[-1].ctypes.data, len(tokens)
        return edits, drafts


def _bias_of(controls: Controls) -> tuple[int, int, int]:
    """The addresses of its ids and its values, and their count."""
    if (known := _BIASES.get(controls)) is None:
        ids, values = controls.bias_ids, controls.bias_values
        known = _BIASES[controls] = ids.ctypes.data, values.ctypes.data, len(ids)
    return known
