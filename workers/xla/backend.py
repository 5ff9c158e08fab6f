"""A model shard on a JAX mesh. Every graph is compiled at the start, and none can be later."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.sampling.xla.compiling import paced
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.workers.backend import FlatBatch
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.progress import progress
from samplepool.workers.weights.source import WeightSource
from samplepool.workers.xla.batch import Bucket
from samplepool.workers.xla.devices import device_kind
from samplepool.workers.xla.graphs import XlaGraphs
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import EvenSplit
from samplepool.workers.xla.weights import XlaWeightStore


class XlaBackend:
    """Runs the plan's layers on a mesh that all of a stage's shards share. See `backend.Backend`.

    They must all construct it together, which loads the weights and compiles every graph. Raises
    InvalidParameterError if the source does not match the model.
    """

    def __init__(
        self,
        spec: ShardSpec,
        plan: XlaPlan,
        mesh: Mesh,
        source: WeightSource,
        num_blocks: int,
        rank: int = 0,
    ) -> None:
        self._plan = plan
        self._replicated = NamedSharding(mesh, PartitionSpec())

        self.weights = XlaWeightStore(spec, plan, mesh)
        self._embedding = self.weights.declare(plan.embedding) if plan.embedding else None
        self._groups = [self.weights.declare(group) for group in plan.groups]
        self._head = self.weights.declare(plan.head) if plan.head else None
        self.weights.fill(source)
        rope = plan.groups[0].rope
        self._rope_table = self._send(rope.table(plan.max_model_len)) if rope else None

        graphs = XlaGraphs(plan, mesh, num_blocks)
        cache = graphs.cache
        zeros = jax.jit(lambda: jnp.zeros(cache.shape, cache.dtype), out_shardings=cache.sharding)
        self._empty_cache = zeros
        self.restore_cache()
        self.adapters = None
        self._alike = graphs.alike
        self._compiled = _compile(graphs, mesh, spec.threads)
        self._run_each_graph()

        own_ids = spec.devices * plan.vocabulary_rows
        self.info = ShardInfo(
            device_kind=device_kind(mesh, plan.dtype),
            block_size=plan.block_size,
            num_blocks=num_blocks,
            vocabulary=EvenSplit(rank, spec.shards).part(plan.model.shape.vocab_size, own_ids),
            weight_bytes=self.weights.nbytes,
            unread=self.weights.unread(source),
        )

    def release_cache(self) -> None:
        self._caches: list[list[jax.Array]] = []

    def restore_cache(self) -> None:
        self._caches = [[self._empty_cache() for _ in group.layers] for group in self._plan.groups]

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """It returns while the devices work, so the sampler's host side overlaps with them."""
        plan = self._plan
        count = len(batch.token_ids)
        wanted = len(batch.sampled)
        if not count:
            return np.empty((0, plan.model.shape.hidden), plan.dtype)
        bucket = next(bucket for bucket in plan.buckets if bucket.tokens >= count)
        packed, x = self._run_layers(range(len(self._groups)), bucket, batch, hidden)
        if not self._head:
            return np.asarray(x)[:count]
        if not wanted:
            return PaddedLogits(x, 0, 0)
        rows = next(rows for rows in plan.logit_buckets if rows >= wanted)
        picked = self._compiled[f"pick {bucket.tokens}"](packed, x)
        return PaddedLogits(self._compiled[f"head {rows}"](self._head, picked), 0, wanted)

    def _run_layers(
        self, groups: Iterable[int], bucket: Bucket, batch: FlatBatch, hidden: Tensor | None
    ) -> tuple[jax.Array, jax.Array]:
        """The batch as the devices have it, and the activations after these groups of layers."""
        packed = self._send(bucket.pack(batch, self._plan.block_size, self._plan.span))
        if self._embedding:
            x = self._compiled[f"embed {bucket.tokens}"](self._embedding, packed)
        else:
            padding = [(0, bucket.tokens - len(batch.token_ids)), (0, 0)]
            x = self._send(np.pad(np.asarray(hidden), padding))
        for index in groups:
            layers = self._compiled[f"layers {self._alike[index]} {bucket.tokens}"]
            caches = self._caches[index]
            weights = self._groups[index]
            self._caches[index], x = layers(caches, weights, packed, self._rope_table, x)
        return packed, x

    def _run_each_graph(self) -> None:
        """A device loads a program, and finds memory for it, when it first runs it."""
        plan = self._plan
        zero = np.zeros(1, np.int32)
        # One token, in block 0.
        batch = FlatBatch(
            token_ids=zero, positions=zero, slots=zero, sampled=zero, block_tables=zero[None]
        )
        hidden = np.zeros((1, plan.model.shape.hidden), plan.dtype)
        for bucket in plan.buckets:
            progress(f"trying a step of {bucket.tokens} tokens")
            packed, x = self._run_layers(sorted(set(self._alike)), bucket, batch, hidden)
            if self._head:
                x = self._compiled[f"pick {bucket.tokens}"](packed, x)
            x.block_until_ready()
        if self._head:
            for rows in plan.logit_buckets:
                self._compiled[f"head {rows}"](self._head, x).block_until_ready()

    def _send(self, values: NDArray[Any]) -> jax.Array:
        """Put an array that all shards have on every device.

        `jax.device_put` would spend a collective to check that they all have the same values.
        """
        return jax.make_array_from_callback(values.shape, self._replicated, lambda _: values)


def _compile(graphs: XlaGraphs, mesh: Mesh, threads: int) -> dict[str, Any]:
    listed = list(graphs)
    jobs: dict[str, Future[Any]] = {}
    compiled: dict[str, Any] = {}
    with ThreadPoolExecutor(threads) as compilers:  # Unlike lowering, compiling frees the GIL.
        for name, function, arguments in listed:
            progress(f"tracing the model's graphs, {len(jobs)} of {len(listed)}")
            jobs[name] = compilers.submit(function.lower(*arguments).compile)  # type: ignore[attr-defined]
        for name, job in jobs.items():
            progress(f"compiling the model's graphs, {len(compiled)} of {len(listed)}")
            compiled[name] = paced(job.result(), mesh)
    return compiled
