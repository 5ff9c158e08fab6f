"""The CPU's primitives, and the sampler that runs the shared logic over them."""

import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingBatch, Snapshot
from samplepool.sampling.cpu import draw, largest, mass, scan
from samplepool.sampling.cpu.rows import BLOCK, Table
from samplepool.sampling.cpu.seen import SeenTokens
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.pipeline import Pipeline
from samplepool.sampling.primitives import DIGIT_BITS, Collective, Cutoff, Peak, Unsplit
from samplepool.sampling.sampler import NO_TOKEN, NOT_FINITE, NOTHING_LEFT, Sampler

Logits = NDArray[np.float32]

_LOGITS_PER_THREAD = 200_000  # Reading fewer takes less time than waking a thread.


class CpuSampler(Sampler):
    """Samples from the ids in `span`, by default all. `shards` hold the other slices."""

    def __init__(
        self, team: Team, span: range | None = None, shards: Collective | None = None
    ) -> None:
        self._team = team
        self._span = span
        self._shards = shards or Unsplit()
        self._seen: WeakKeyDictionary[SamplingBatch, SeenTokens] = WeakKeyDictionary()
        self._copies = np.empty((0, 0), np.float32)
        self._lock = threading.Lock()  # The two members above serve one call at a time.

    def _width(self, step: Snapshot) -> int:
        return step.batch.vocab_size if self._span is None else len(self._span)

    @np.errstate(over="ignore", invalid="ignore")
    def _sample(self, logits: Logits, step: Snapshot) -> tuple[NDArray[np.int64], dict[int, str]]:
        with self._lock:
            pipeline = self._pipeline(logits, step)
            token_ids = pipeline.tokens().astype(np.int64)
        return token_ids, {
            row: NOT_FINITE if pipeline.peak.logit[row] > 0 else NOTHING_LEFT
            for row in (token_ids == NO_TOKEN).nonzero()[0].tolist()
        }

    @np.errstate(over="ignore", invalid="ignore")
    def _probabilities(self, logits: Logits, step: Snapshot) -> Logits:
        with self._lock:
            probabilities: Logits = self._pipeline(logits, step).probabilities()
        return probabilities

    def _pipeline(self, logits: Logits, step: Snapshot) -> Pipeline:
        first_id = 0 if self._span is None else self._span.start
        drawable = range(first_id, min(first_id + logits.shape[1], step.batch.token_limit))
        seen = self._seen.get(step.batch) or self._seen.setdefault(step.batch, SeenTokens(drawable))
        seen.catch_up(step)
        if len(self._copies) < len(step) or self._copies.shape[1] < len(drawable) + BLOCK:
            # Only the pages of penalized rows are ever touched.
            self._copies = np.empty((len(step), (len(drawable) // BLOCK + 2) * BLOCK), np.float32)
        primitives = CpuPrimitives(self._team, logits, step, drawable, seen, self._copies)
        return Pipeline(primitives, self._shards, step.settings)


class CpuPrimitives:
    """See `primitives.Primitives`."""

    xp = np

    def __init__(
        self,
        team: Team,
        logits: Logits,
        step: Snapshot,
        drawable: range,
        seen: SeenTokens,
        copies: Logits,
    ) -> None:
        self._team, self._step, self._drawable = team, step, drawable
        self._seen, self._copies = seen, copies
        self._rows = len(step)
        self._logits = logits if logits.strides[1] == logits.itemsize else logits.copy()
        self._addresses = self._logits.ctypes.data + np.arange(len(step)) * self._logits.strides[0]
        self._maxima = np.empty((len(step), -(-len(drawable) // BLOCK)), np.float32)
        top_k = step.settings["top_k"]
        self._reads = np.where(top_k > 0, np.minimum(top_k * BLOCK, len(drawable)), len(drawable))

    def scan(self) -> Table:
        step, peaks = self._step, np.empty((self._rows, 2))
        history = step.slots, self._seen.entries, self._seen.sizes
        reads = self._rows * len(self._drawable)
        self._run(scan.scan, reads, step.settings, *history, self._copies, peaks)
        return peaks

    def largest(self, counts: Table, most: int) -> Table:
        out = np.full((self._rows, most), -np.inf, np.float32)
        # A step of the heap costs about as much as reading eight blocks.
        self._run(largest.largest, self._rows * most * 8 * BLOCK, counts, out)
        return out

    def draw(self, peak: Peak, cutoff: Cutoff, active: Table) -> Table:
        step, winners = self._step, np.zeros((self._rows, 3))
        arguments = step.settings, step.positions, *peak, *cutoff, active, winners
        self._run(draw.draw, self._reads @ active, *arguments)
        return winners

    def masses(self, peak: Peak, floor: Table, inner: Cutoff, active: Table) -> Table:
        out = np.zeros((self._rows, 2), np.int64)
        arguments = self._step.settings, peak.logit, floor, *inner, active, out
        self._run(mass.masses, self._reads @ active, *arguments)
        return out

    def histogram(
        self, peak: Peak, floor: Table, digits: Table, active: Table, by_mass: bool
    ) -> Table:
        bins = np.zeros((self._rows, 2**DIGIT_BITS), np.int64)
        digits = np.ascontiguousarray(digits)
        arguments = self._step.settings, peak.logit, floor, digits, active, by_mass, bins
        self._run(mass.histogram, self._reads @ active, *arguments)
        return bins

    def weights(self, peak: Peak, cutoff: Cutoff) -> Table:
        settings, width = self._step.settings, len(self._drawable)
        logits = np.where(
            settings["penalized"][:, None],
            self._copies[: self._rows, :width],
            self._logits[:, :width],
        )
        least, last_id = cutoff.logit[:, None], cutoff.last_id[:, None]
        kept = (logits > least) | ((logits == least) & (np.array(self._drawable) <= last_id))
        scores = (logits - peak.logit[:, None]) / settings["temperature"][:, None]
        weights = np.zeros(self._logits.shape)
        np.exp(scores, out=weights[:, :width], where=kept, dtype=np.float64)
        return weights

    def _run(self, kernel: Callable[..., None], reads: int | Table, *arguments: object) -> None:
        threads = min(self._rows, int(reads) // _LOGITS_PER_THREAD)
        row_data = self._addresses, self._maxima, len(self._drawable), self._drawable.start
        self._team.run(kernel, threads, np.zeros(1, np.int64), *row_data, *arguments)
