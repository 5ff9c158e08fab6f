"""A sampler's shards on threads of one process, to check a split vocabulary without a cluster."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.results import Logits, Logprobs, SampleResult
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot

Result = TypeVar("Result")

_PATIENCE = 600  # Seconds, which have to cover a first compilation.


class SplitSampler(Sampler):
    """`cuts` gives the ids at which a vocabulary of some size passes to the next slice."""

    def __init__(
        self,
        make: Callable[[range, Collective], Sampler],
        cuts: Callable[[int], Sequence[int]],
    ) -> None:
        self.bytes_sent = 0  # By all shards together.
        self._make, self._cuts = make, cuts
        self._shards: dict[int, list[tuple[range, Sampler, _Meeting]]] = {}

    def _sample(self, logits: Logits, step: Snapshot) -> SampleResult:
        first, *others = self._on_all(logits, lambda sampler, own: sampler.sample(own, step))
        for other in others:
            if (other.token_ids != first.token_ids).any() or other.logprobs != first.logprobs:
                raise AssertionError("the shards disagree")
        return first

    def _probabilities(self, logits: Logits, step: Snapshot) -> Logits:
        return np.hstack(self._on_all(logits, lambda s, own: s.probabilities(own, step)))

    def _score(
        self, logits: Logits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        return self._on_all(
            logits, lambda s, own: s.score(own, token_ids.tolist(), counts.tolist())
        )[0]

    def _on_all(self, logits: Logits, call: Callable[[Sampler, Logits], Result]) -> list[Result]:
        size = logits.shape[1]
        if size not in self._shards:
            spans = [range(*ends) for ends in pairwise([0, *self._cuts(size), size])]
            table, barrier = [None] * len(spans), threading.Barrier(len(spans), timeout=_PATIENCE)
            meetings = [_Meeting(rank, table, barrier) for rank in range(len(spans))]
            self._shards[size] = [
                (span, self._make(span, meeting), meeting)
                for span, meeting in zip(spans, meetings, strict=True)
            ]

        def run(span: range, sampler: Sampler, meeting: _Meeting) -> Result:
            try:
                return call(sampler, logits[:, span.start : span.stop])
            except BaseException:
                meeting.barrier.abort()  # The others would wait for this shard.
                raise

        shards = self._shards.pop(size)  # They are kept only if the call succeeds.
        with ThreadPoolExecutor(len(shards)) as threads:
            futures = [threads.submit(run, *shard) for shard in shards]
        for error in (future.exception() for future in futures):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        results = [future.result() for future in futures]
        for _, _, meeting in shards:
            self.bytes_sent, meeting.bytes_sent = self.bytes_sent + meeting.bytes_sent, 0
        self._shards[size] = shards
        return results


def even_cuts(slices: int) -> Callable[[int], list[int]]:
    return lambda size: [size * number // slices for number in range(1, slices)]


class _Meeting:
    """See `primitives.Collective`."""

    def __init__(self, rank: int, table: list[Array], barrier: threading.Barrier) -> None:
        self.rank, self.size = rank, len(table)
        self.barrier = barrier
        self.bytes_sent = 0
        self._table = table

    def all_gather(self, array: Array) -> Array:
        self.bytes_sent += array.nbytes
        return self._exchange(array)

    def broadcast(self, array: Array) -> Array:
        self.bytes_sent += 0 if self.rank else array.nbytes
        return self._exchange(array)[0]

    def _exchange(self, array: Array) -> Array:
        self._table[self.rank] = array
        self.barrier.wait()
        stack = np.stack if isinstance(array, np.ndarray) else sys.modules["torch"].stack
        gathered = stack(self._table)
        self.barrier.wait()
        return gathered
