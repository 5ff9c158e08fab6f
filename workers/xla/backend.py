"""A model shard on a JAX mesh. Every graph is compiled at the start, and none can be later."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from samplepool.sampling.results import Tensor
from samplepool.sampling.xla.compiling import paced
from samplepool.sampling.xla.padded import PaddedLogits
from samplepool.workers.backend import FlatBatch
from samplepool.workers.capacity import CacheSize
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.progress import progress
from samplepool.workers.weights.source import WeightSource
from samplepool.workers.xla.adapters import LoadedPiece, Weights, XlaAdapterStore
from samplepool.workers.xla.batch import Bucket
from samplepool.workers.xla.devices import device_kind
from samplepool.workers.xla.graphs import XlaGraphs, graph_name
from samplepool.workers.xla.lora import LowRanks, list_tiles
from samplepool.workers.xla.pieces import Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import EvenSplit
from samplepool.workers.xla.weights import XlaWeightStore


class _StepAdapters(NamedTuple):
    """The adapters of a step's tokens, or of its sampled tokens."""

    slots: NDArray[np.int32]  # Padded with zeros.
    in_use: frozenset[int]  # With 0, if a token has no adapter.
    tiles: jax.Array
    sent_slots: jax.Array | None  # Only experts need them on the devices.


class _Routed(NamedTuple):
    """What the routers of a group of layers chose in one run. See `XlaBackend._run_piece`."""

    ids: list[jax.Array]  # For each router, [tokens, top_k].
    is_own: NDArray[np.bool_] | None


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
        size: CacheSize,
        rank: int = 0,
    ) -> None:
        self._plan = plan
        self._replicated = NamedSharding(mesh, PartitionSpec())

        self.weights = XlaWeightStore(spec, plan, mesh)
        graphs = XlaGraphs(plan, mesh, size)
        self._alike = graphs.alike
        self._embedding = self._declare("embed", plan.embedding) if plan.embedding else None
        self._groups = [
            self._declare(f"layers {alike}", group)
            for alike, group in zip(graphs.alike, plan.groups, strict=True)
        ]
        self._head = self._declare("head", plan.head) if plan.head else None
        self.weights.fill(source)
        self._rope_tables = {one: self._send(one.table(plan.max_model_len)) for one in plan.ropes}

        makers = {shape: _zeros_maker(shape) for shape in graphs.caches.values()}
        self._cache_makers = {layer: makers[shape] for layer, shape in graphs.caches.items()}
        self._routed: dict[int, list[_Routed]] = {}  # By group, each of its runs in the last step.
        self._compiled = _compile(graphs, mesh, spec.threads)
        self.adapters = None
        if plan.max_loras:
            pieces = [*filter(None, (self._embedding, *self._groups, self._head))]
            self.adapters = XlaAdapterStore(
                plan, mesh, weights=self.weights, pieces=pieces, compiled=self._compiled
            )
        self.restore_cache()
        self._run_each_graph()

        own_ids = spec.devices * plan.vocabulary_rows
        self.info = ShardInfo(
            device_kind=device_kind(mesh, plan.dtype),
            block_size=plan.block_size,
            num_blocks=size.num_blocks,
            window=size.window,
            num_window_blocks=size.num_window_blocks,
            vocabulary=EvenSplit(rank, spec.shards).part(plan.model.shape.vocab_size, own_ids),
            weight_bytes=self.weights.nbytes,
            unread=self.weights.unread(source),
        )

    def release_cache(self) -> None:
        self._caches: dict[int, jax.Array] = {}
        self._routed = {}
        if self.adapters:
            self.adapters.release()

    def restore_cache(self) -> None:
        if self.adapters:
            self.adapters.allocate()
        self._caches = {layer: make() for layer, make in self._cache_makers.items()}

    def routed_experts(self, tokens: int) -> Tensor:
        """It waits for the devices."""
        groups = []
        for first, *others in self._routed.values():
            ids = np.stack(first.ids, 1)
            for run in others:
                ids[run.is_own] = np.stack(run.ids, 1)[run.is_own]
            groups.append(ids[:tokens])
        if not (groups and tokens):
            return np.empty((tokens, self._plan.routers, self._plan.top_k), np.int32)
        return np.concatenate(groups, 1)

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
        slots = None if batch.adapters is None else batch.adapters[batch.sampled]
        return PaddedLogits(self._run_head(self._head, rows, picked, slots), 0, wanted)

    def _declare(self, name: str, piece: Piece) -> LoadedPiece:
        return LoadedPiece(name, piece, self.weights.declare(piece))

    def _run_layers(
        self, groups: Iterable[int], bucket: Bucket, batch: FlatBatch, hidden: Tensor | None
    ) -> tuple[jax.Array, jax.Array]:
        """The batch as the devices have it, and the activations after these groups of layers."""
        on_host = bucket.pack(batch, self._plan.block_size, self._plan.span)
        packed = self._send(on_host)
        adapters = self._step_adapters(batch.adapters, bucket.tokens)
        select = f"select {bucket.tokens}"
        self._routed = {}

        def embed(weights: Weights, _: object) -> Any:
            return self._compiled[f"embed {bucket.tokens}"](weights, packed)

        def layers(index: int, x: jax.Array, weights: Weights, is_own: NDArray[Any] | None) -> Any:
            group = self._groups[index]
            graph = self._compiled[graph_name(group.name, bucket.tokens, adapters is not None)]
            own = packed if is_own is None else self._send(bucket.caching_only(on_host, is_own))
            caches = [self._caches[layer] for layer in group.piece.caches]
            tables = [self._rope_tables[rope] for rope in group.piece.ropes]
            caches, x, ids = graph(caches, weights, own, tables, x, _low_ranks(group, adapters))
            self._caches.update(zip(group.piece.caches, caches, strict=True))
            if ids:
                self._routed.setdefault(index, []).append(_Routed(ids, is_own))
            return x

        if self._embedding:
            x = self._run_piece(self._embedding, embed, adapters, select)
        else:
            padding = [(0, bucket.tokens - len(batch.token_ids)), (0, 0)]
            x = self._send(np.pad(np.asarray(hidden), padding))
        for index in groups:
            x = self._run_piece(self._groups[index], partial(layers, index, x), adapters, select)
        return packed, x

    def _run_head(
        self, head: LoadedPiece, rows: int, x: jax.Array, slots: NDArray[np.int32] | None
    ) -> jax.Array:
        adapters = self._step_adapters(slots, rows)
        graph = self._compiled[graph_name(head.name, rows, adapters is not None)]

        def run(weights: Weights, _: object) -> Any:
            return graph(weights, x, _low_ranks(head, adapters))

        return self._run_piece(head, run, adapters, f"select logits {rows}")

    def _run_piece(
        self,
        loaded: LoadedPiece,
        run: Callable[[Weights, NDArray[np.bool_] | None], jax.Array],
        adapters: _StepAdapters | None,
        select: str,
    ) -> jax.Array:
        """A piece runs once more for each adapter in the step that replaces one of its tensors.

        `run` takes the weights, and then which tokens the run is for, or None for all.
        """
        if adapters is None:
            return run(loaded.weights, None)
        slots = sorted(adapters.in_use & loaded.replaced.keys())
        needs_base = len(slots) < len(adapters.in_use)
        result = run(loaded.weights if needs_base else loaded.weights_of(slots.pop()), None)
        for slot in slots:
            is_own = adapters.slots == slot
            own = run(loaded.weights_of(slot), is_own)
            result = self._compiled[select](self._send(is_own), own, result)
        return result

    def _step_adapters(self, slots: NDArray[np.int32] | None, size: int) -> _StepAdapters | None:
        if slots is None:
            return None
        padded = np.pad(slots, (0, size - len(slots)))
        in_use = frozenset(np.unique(slots).tolist())
        return _StepAdapters(
            slots=padded,
            in_use=in_use,
            tiles=self._send(list_tiles(padded)),
            sent_slots=self._send(padded) if self._plan.top_k else None,
        )

    def _run_each_graph(self) -> None:
        """A device loads a program, and finds memory for it, when it first runs it."""
        plan = self._plan
        zero = np.zeros(1, np.int32)
        # One token, in block 0.
        batch = FlatBatch(
            token_ids=zero, positions=zero, slots=zero, sampled=zero, block_tables=zero[None]
        )
        hidden = np.zeros((1, plan.model.shape.hidden), plan.dtype)
        groups = sorted(set(self._alike))
        for slots in (None, zero) if self.adapters else (None,):
            for bucket in plan.buckets:
                progress(f"trying a step of {bucket.tokens} tokens")
                packed, x = self._run_layers(groups, bucket, batch._replace(adapters=slots), hidden)
                if self._head:
                    x = self._compiled[f"pick {bucket.tokens}"](packed, x)
                x.block_until_ready()
            if self._head:
                for rows in plan.logit_buckets:
                    self._run_head(self._head, rows, x, slots).block_until_ready()

    def _send(self, values: NDArray[Any]) -> jax.Array:
        """Put an array that all shards have on every device.

        `jax.device_put` would spend a collective to check that they all have the same values.
        """
        return jax.make_array_from_callback(values.shape, self._replicated, lambda _: values)


def _low_ranks(loaded: LoadedPiece, adapters: _StepAdapters | None) -> LowRanks | None:
    if not (adapters and loaded.factors):
        return None
    slots = adapters.sent_slots if loaded.piece.top_k else None
    return LowRanks(adapters.tiles, slots, loaded.factors)


def _zeros_maker(array: jax.ShapeDtypeStruct) -> Callable[[], jax.Array]:
    return jax.jit(lambda: jnp.zeros(array.shape, array.dtype), out_shardings=array.sharding)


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
