"""The sampler that runs pipeline.py over the Numba kernels."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from samplepool.sampling.controls import Controls
from samplepool.sampling.cpu.kernels.edits import EDITS
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table
from samplepool.sampling.cpu.pipeline import CpuPipeline
from samplepool.sampling.cpu.reports import Asked, raw_logprobs
from samplepool.sampling.cpu.rows import CpuRows
from samplepool.sampling.cpu.seen import SeenTokens
from samplepool.sampling.cpu.simd import LANES
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.primitives import ANY_ID, Bitmask, Collective, Unsplit
from samplepool.sampling.results import Logits, Logprobs, SampleResult
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.settings import BIAS, RAW_LOGPROBS
from samplepool.sampling.snapshot import Snapshot, SourceBatch

_ignore_float_errors = np.errstate(over="ignore", invalid="ignore", divide="ignore")
# NumPy is slow to give an array's address, so those of the biases are cached. The cache is not on
# the `Controls`, because a copy of one would then point into the original's arrays.
_BIASES: WeakKeyDictionary[Controls, tuple[int, int, int]] = WeakKeyDictionary()


class CpuSampler(Sampler):
    """The sampler for CPUs. Several threads may call it, and it serves them one at a time.

    Args:
        team: The threads that run its kernels.
        span: The ids that its logits are of, by default the whole vocabulary.
        shards: The collective of the samplers that hold the other slices.
        owns_logits: Lets it write into the logits, which spares copying the rows that it edits.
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

    def _width(self, snapshot: Snapshot) -> int:
        return snapshot.batch.vocab_size if self._span is None else len(self._span)

    def _id_limit(self, logits: Logits) -> int:
        return super()._id_limit(logits) if self._span is None else ANY_ID

    @_ignore_float_errors
    def _sample(self, logits: Logits, snapshot: Snapshot) -> SampleResult:
        with self._lock:
            return self._pipeline(logits, snapshot).sample()

    @_ignore_float_errors
    def _probabilities(self, logits: Logits, snapshot: Snapshot) -> Logits:
        with self._lock:
            probabilities: Logits = self._pipeline(logits, snapshot).probabilities()
        return probabilities

    @_ignore_float_errors
    def _score(self, logits: Logits, token_ids: Table, counts: Table) -> list[Logprobs | None]:
        span = self._span_of(logits)
        rows = CpuRows.unedited(self._team, span, len(span), logits).scan()
        return raw_logprobs(rows, self._shards, Asked(token_ids, counts))

    def _span_of(self, logits: Logits) -> range:
        return range(logits.shape[1]) if self._span is None else self._span

    def _pipeline(self, logits: Logits, snapshot: Snapshot) -> CpuPipeline:
        span = self._span_of(logits)
        seen = self._seen.get(snapshot.batch)
        if seen is None:
            seen = SeenTokens(span)
            self._seen[snapshot.batch] = seen
        seen.catch_up(snapshot)
        if len(self._copies) < len(snapshot) or self._copies.shape[1] < len(span) + BLOCK:
            # It takes little real memory, since only the pages of edited rows are ever touched.
            self._copies = _aligned_rows(len(snapshot), (len(span) // BLOCK + 2) * BLOCK)
        step_logits = CpuStepLogits(
            team=self._team,
            span=span,
            logits=logits,
            snapshot=snapshot,
            seen=seen,
            copies=self._copies,
            owns_logits=self._owns_logits,
        )
        return CpuPipeline(step_logits, self._shards, snapshot)


@dataclass
class CpuStepLogits:
    """See `protocols.StepLogits`. `masked` overwrites the rows that `penalized` returned."""

    team: Team
    span: range
    logits: Logits
    snapshot: Snapshot
    seen: SeenTokens
    copies: Logits
    owns_logits: bool

    def raw(self, rows: Table) -> CpuRows:
        return CpuRows.unedited(self.team, self.span, len(self.span), self.logits).take(rows).scan()

    def penalized(self, rows: Table) -> CpuRows:
        edits, _drafts = self._edits({})
        edits["bias_count"][self.snapshot.settings["bias_last"]] = 0
        part = self._rows(len(self.span)).take(rows)
        return part.scan(edits[rows], self.snapshot.slots[rows], self.seen, self.copies)

    def masked(self, masks: Mapping[int, Bitmask]) -> CpuRows:
        edits, _drafts = self._edits(masks)
        if self.owns_logits:  # Raw logprobs need the unedited logits later.
            edits["in_place"] = (self.snapshot.settings["needs"] & RAW_LOGPROBS) == 0
        drawable = len(range(self.span.start, min(self.span.stop, self.snapshot.batch.token_limit)))
        return self._rows(drawable).scan(edits, self.snapshot.slots, self.seen, self.copies)

    def _rows(self, width: int) -> CpuRows:
        snapshot = self.snapshot
        return CpuRows.over(
            self.team, self.span, width, self.logits, snapshot.settings, snapshot.positions
        )

    def _edits(self, masks: Mapping[int, Bitmask]) -> tuple[Table, Table | None]:
        """A record of EDITS for each row, and an array that they point into.

        The caller must hold on to that array until the scan has run.
        """
        snapshot = self.snapshot
        edits = np.zeros(len(snapshot), EDITS)
        if masks:
            edits["mask"][list(masks)] = [mask.ctypes.data for mask in masks.values()]
        if len(rows := snapshot.rows_with(BIAS)):
            biases = np.array([_bias_of(snapshot.histories[row].controls) for row in rows.tolist()])
            ids, values, counts = biases.T
            edits["bias_ids"][rows] = ids
            edits["bias_values"][rows] = values
            edits["bias_count"][rows] = counts
        return edits, self.seen.count_drafts(snapshot, edits)


def _aligned_rows(rows: int, width: int) -> Logits:
    """An empty array that starts on a cache line, so that no vector's store touches two."""
    flat = np.empty(rows * width + LANES, np.float32)
    start = -(flat.ctypes.data // flat.itemsize) % LANES
    return flat[start : start + rows * width].reshape(rows, width)


def _bias_of(controls: Controls) -> tuple[int, int, int]:
    """The addresses of the biased ids and of their values, and their count."""
    bias = _BIASES.get(controls)
    if bias is None:
        ids = controls.bias_ids
        values = controls.bias_values
        bias = ids.ctypes.data, values.ctypes.data, len(ids)
        _BIASES[controls] = bias
    return bias
