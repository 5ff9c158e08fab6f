"""A sampler's shards on threads of one process, to check a split vocabulary without a cluster."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.primitives import Array, Collective
from samplepool.sampling.results import Logits, Logprobs, SampleResult
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot

Result = TypeVar("Result")

_BARRIER_SECONDS = 600  # Long enough for a first compilation.


class SplitSampler(Sampler):
    """Takes whole rows, and runs a sampler for each slice of them on a thread of its own.

    Args:
        make: Makes one shard's sampler from its slice and its collective.
        cuts: Given a vocabulary's size, the ids at which the second and later slices start.

    Raises:
        AssertionError: From `sample`, if the shards' tokens or logprobs differ.
    """

    def __init__(
        self,
        make: Callable[[range, Collective], Sampler],
        cuts: Callable[[int], Sequence[int]],
    ) -> None:
        self.bytes_sent = 0  # By all shards together.
        self._make = make
        self._cuts = cuts
        self._shards: dict[int, list[_SliceShard]] = {}  # By the vocabulary's size.

    def _sample(self, logits: Logits, snapshot: Snapshot) -> SampleResult:
        first, *others = self._on_all(logits, lambda sampler, own: sampler.sample(own, snapshot))
        for other in others:
            if (other.token_ids != first.token_ids).any() or other.logprobs != first.logprobs:
                raise AssertionError("the shards disagree")
        return first

    def _probabilities(self, logits: Logits, snapshot: Snapshot) -> Logits:
        slices = self._on_all(logits, lambda sampler, own: sampler.probabilities(own, snapshot))
        return np.hstack(slices)

    def _score(
        self, logits: Logits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        return self._on_all(
            logits, lambda sampler, own: sampler.score(own, token_ids.tolist(), counts.tolist())
        )[0]

    def _on_all(self, logits: Logits, call: Callable[[Sampler, Logits], Result]) -> list[Result]:
        """Call every shard's sampler with its own slice of `logits`, all at once."""

        def run(shard: _SliceShard) -> Result:
            try:
                return call(shard.sampler, logits[:, shard.span.start : shard.span.stop])
            except BaseException:
                shard.collective.barrier.abort()  # The others would wait for this shard.
                raise

        size = logits.shape[1]
        # An aborted barrier stays broken, so the shards are put back only if the call succeeds.
        shards = self._shards.pop(size, None) or self._make_shards(size)
        with ThreadPoolExecutor(len(shards)) as threads:
            futures = [threads.submit(run, shard) for shard in shards]
        for future in futures:
            error = future.exception()
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        results = [future.result() for future in futures]
        for shard in shards:
            self.bytes_sent += shard.collective.bytes_sent
            shard.collective.bytes_sent = 0
        self._shards[size] = shards
        return results

    def _make_shards(self, size: int) -> list["_SliceShard"]:
        spans = [range(start, stop) for start, stop in pairwise([0, *self._cuts(size), size])]
        arrays: list[Array] = [None] * len(spans)
        barrier = threading.Barrier(len(spans), timeout=_BARRIER_SECONDS)
        shards = []
        for rank, span in enumerate(spans):
            collective = _ThreadCollective(rank, arrays, barrier)
            shards.append(_SliceShard(span, self._make(span, collective), collective))
        return shards


def even_cuts(slices: int) -> Callable[[int], list[int]]:
    """The `cuts` for this many slices of nearly one width."""
    return lambda size: [size * number // slices for number in range(1, slices)]


class _ThreadCollective:
    """A `primitives.Collective` of threads. Each puts its array in its place of a shared list."""

    def __init__(self, rank: int, table: list[Array], barrier: threading.Barrier) -> None:
        self.rank = rank
        self.size = len(table)
        self.barrier = barrier
        self.bytes_sent = 0
        self._table = table

    def all_gather(self, array: Array) -> Array:
        self.bytes_sent += array.nbytes
        return self._exchange(array)

    def broadcast(self, array: Array) -> Array:
        if self.rank == 0:
            self.bytes_sent += array.nbytes
        return self._exchange(array)[0]

    def _exchange(self, array: Array) -> Array:
        self._table[self.rank] = array
        self.barrier.wait()
        stack = np.stack if isinstance(array, np.ndarray) else sys.modules["torch"].stack
        gathered = stack(self._table)
        self.barrier.wait()  # No thread may put its next array there before all have read these.
        return gathered


class _SliceShard(NamedTuple):
    span: range
    sampler: Sampler
    collective: _ThreadCollective
