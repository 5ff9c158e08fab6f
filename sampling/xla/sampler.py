"""The sampler for a mesh of XLA devices, each of which holds a slice of the vocabulary."""

import threading
from collections.abc import Callable, Iterable
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from samplepool.sampling.batch import SamplingBatch
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.results import Logits, Logprobs, SampleResult, Tensor
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.snapshot import Snapshot
from samplepool.sampling.xla import reports
from samplepool.sampling.xla.compiling import Graph
from samplepool.sampling.xla.fields import plain_records
from samplepool.sampling.xla.graphs import SamplerGraphs, graphs_on
from samplepool.sampling.xla.padded import AXIS, PaddedLogits, padded_width
from samplepool.sampling.xla.pipeline import XlaPipeline
from samplepool.sampling.xla.seen import TokenCountTable
from samplepool.sampling.xla.tiles import raw_tiles

_LIVE_TILES = 12  # A bound on what the graphs of one tile hold at once.


class XlaSampler(Sampler):
    """The sampler for JAX's devices.

    `PaddedLogits` stay on the devices. Any other logits pass through the host.

    Args:
        mesh: The devices, on the one axis "model". By default JAX's first device. If it spans
            processes, all must make the same calls, and plugins run in its first device's process.

    Raises:
        InvalidParameterError: For a mesh with other axes, or padded logits of the wrong shape.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = Mesh(np.array(jax.local_devices()[:1]), (AXIS,)) if mesh is None else mesh
        if self._mesh.axis_names != (AXIS,):
            raise InvalidParameterError("mesh", f"should have the one axis {AXIS!r}")
        self._vocab_size: int | None = None  # From `warm_up`, since `PaddedLogits` do not say.
        self._seen: tuple[SamplerGraphs, TokenCountTable] | None = None
        self._lock = threading.Lock()  # Devices have to get their graphs in one order.

    @classmethod
    def in_slices(cls, count: int) -> Self:
        """On this process's first `count` devices."""
        if not 1 <= count <= len(devices := jax.local_devices()):
            raise InvalidParameterError("count", f"should be 1 to {len(devices)}, JAX's devices")
        return cls(Mesh(np.array(devices[:count]), (AXIS,)))

    def graphs(
        self,
        vocab_size: int,
        row_buckets: Iterable[int],
        max_slots: int,
        platform: str | None = None,
    ) -> list[Graph]:
        """All that `warm_up` compiles, or would if the mesh's devices were of `platform`."""
        graphs = self._graphs(vocab_size)
        graphs = SamplerGraphs(self._mesh, graphs.width, platform) if platform else graphs
        needed = graphs.needed(tuple(row_buckets), max_slots)
        return [graphs.graph(name, rows) for name, rows in needed]

    def device_bytes(self, vocab_size: int, max_slots: int) -> int:
        """A bound for one device: the histories, a copy of each slot's logits, and working room."""
        graphs = self._graphs(vocab_size)
        rows = 2 * max_slots + _LIVE_TILES * graphs.tile
        return 4 * (rows * graphs.width // self._mesh.size + graphs.tile * graphs.width)

    def warm_up(
        self,
        vocab_size: int,
        row_buckets: Iterable[int],
        max_slots: int,
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        """After this, nothing compiles for a batch of up to `max_slots` rows."""
        graphs = self._graphs(vocab_size)
        needed = graphs.needed(tuple(row_buckets), max_slots)
        with self._lock:
            for number, (name, rows) in enumerate(needed):
                progress(f"compiling the sampler's graphs, {number} of {len(needed)}")
                graphs.compiled(name, rows)
            self._vocab_size = vocab_size
            self._seen = (graphs, TokenCountTable(graphs, max_slots))

    def _sample(self, logits: Logits, snapshot: Snapshot) -> SampleResult:
        if not len(snapshot):
            return SampleResult(np.zeros(0, np.int64), {})
        with self._lock:
            return self._pipeline(logits, snapshot).sample()

    def _probabilities(self, logits: Logits, snapshot: Snapshot) -> Logits:
        if not len(snapshot):
            return np.zeros((0, snapshot.batch.vocab_size), np.float32)
        with self._lock:
            return self._pipeline(logits, snapshot).probabilities()

    def _score(
        self, logits: Logits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        vocab_size = self._id_limit(logits)
        records = plain_records(len(logits))
        graphs = self._graphs(vocab_size)
        records["token_id"] = token_ids
        records["listed"] = counts
        with self._lock:
            tiles = raw_tiles(graphs, logits, np.arange(len(logits)), vocab_size)
            found = reports.logprobs(graphs, tiles, records, vocab_size)
        return [found.get(row) for row in range(len(logits))]

    def _as_array(self, logits: Tensor) -> Tensor:
        return logits if isinstance(logits, PaddedLogits) else super()._as_array(logits)

    def _id_limit(self, logits: Logits | PaddedLogits) -> int:
        if not isinstance(logits, PaddedLogits):
            return super()._id_limit(logits)
        if self._vocab_size is None:
            raise InvalidParameterError("logits", "are padded, so scoring them needs warm_up first")
        self._check_padded(logits, len(logits), self._vocab_size)
        return self._vocab_size

    def _checked(self, logits: Tensor, batch: SamplingBatch | Snapshot) -> tuple[Tensor, Snapshot]:
        if not isinstance(logits, PaddedLogits):
            return super()._checked(logits, batch)
        snapshot = batch if isinstance(batch, Snapshot) else batch.snapshot()
        self._check_padded(logits, len(snapshot), snapshot.batch.vocab_size)
        return logits, snapshot

    def _check_padded(self, logits: PaddedLogits, rows: int, vocab_size: int) -> None:
        wanted = rows, padded_width(vocab_size, self._mesh.size)
        if len(logits) != rows or (rows and logits.array.shape[1] != wanted[1]):
            shape = len(logits), logits.array.shape[1]
            raise InvalidParameterError("logits", f"should have padded shape {wanted}, got {shape}")
        if rows and logits.array.dtype != np.float32:
            raise InvalidParameterError("logits", f"should be float32, got {logits.array.dtype}")

    def _graphs(self, vocab_size: int) -> SamplerGraphs:
        width = padded_width(vocab_size, self._mesh.size)
        if self._seen and self._seen[0].width == width:  # `graphs_on` may have evicted them.
            return self._seen[0]
        return graphs_on(self._mesh, width)

    def _pipeline(self, logits: Logits, snapshot: Snapshot) -> XlaPipeline:
        graphs = self._graphs(snapshot.batch.vocab_size)
        if not self._seen or self._seen[0] is not graphs:
            self._seen = graphs, TokenCountTable(graphs)
        return XlaPipeline(graphs, logits, snapshot, self._seen[1])
