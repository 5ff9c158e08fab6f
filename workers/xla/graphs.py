"""The graphs of a step. Layers that are alike share one, so depth adds nothing to compile."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from samplepool.sampling.xla.compiling import Graph
from samplepool.workers.capacity import CacheSize
from samplepool.workers.xla.batch import Bucket
from samplepool.workers.xla.lora import LowRanks
from samplepool.workers.xla.ops import XlaOps
from samplepool.workers.xla.pieces import Piece
from samplepool.workers.xla.plan import XlaPlan
from samplepool.workers.xla.split import AXIS

# Otherwise XLA skips a rounding to bfloat16 wherever it happens to fuse, which follows the shapes.
_OPTIONS = {"xla_allow_excess_precision": False}
_WHOLE = P()
_SPLIT = P(AXIS)
_LOGITS = P(None, AXIS)


def graph_name(piece: str, size: int, adapted: bool) -> str:
    return f"{piece} {size} with adapters" if adapted else f"{piece} {size}"


class XlaGraphs:
    """Yields every graph that a plan needs, ready to be lowered. It needs no weights.

    A step runs `embed`, then `layers` for each group of layers, then `pick` and `head`. A step
    with adapters has graphs of its own for the layers and the head, so that others pay nothing.
    """

    def __init__(self, plan: XlaPlan, mesh: Mesh, size: CacheSize) -> None:
        self._plan = plan
        self._mesh = mesh
        self.caches = {layer: self._cache(layer, size) for layer in plan.caches}
        signatures = [
            (group.signature, [plan.caches[layer] for layer in group.caches])
            for group in plan.groups
        ]
        # For each group of layers, the first one that is like it.
        self.alike = [signatures.index(signature) for signature in signatures]

    def __iter__(self) -> Iterator[Graph]:
        plan = self._plan
        for bucket in plan.buckets:
            if plan.embedding:
                yield self._embed(plan.embedding, bucket)
            for index in sorted(set(self.alike)):
                yield self._layers(index, bucket)
            if plan.head:
                yield self._pick(bucket)
        if plan.head:
            yield from (self._head(plan.head, rows) for rows in plan.logit_buckets)
        if plan.max_loras:
            yield from self._for_adapters()

    def _for_adapters(self) -> Iterator[Graph]:
        plan = self._plan
        for index in sorted(set(self.alike)):
            yield from self._slots(f"layers {index}", plan.groups[index])
            yield from (self._layers(index, bucket, adapted=True) for bucket in plan.buckets)
        for bucket in plan.buckets:
            yield self._select(f"select {bucket.tokens}", self._hidden(bucket.tokens))
        if plan.head:
            yield from self._slots("head", plan.head)
            for rows in plan.logit_buckets:
                yield self._head(plan.head, rows, adapted=True)
                shape = rows, plan.devices * plan.vocabulary_rows
                logits = self._abstract(shape, np.float32, _LOGITS)
                yield self._select(f"select logits {rows}", logits)

    def _embed(self, piece: Piece, bucket: Bucket) -> Graph:
        def embed(weights: Sequence[Array], packed: Array) -> Any:
            ops = XlaOps(self._plan, piece, weights)
            ops.batch = bucket.unpack(packed)
            return ops.run(None, self._plan.dtype)

        arguments = self._weights(piece), self._packed(bucket)
        return self._graph(f"embed {bucket.tokens}", embed, arguments, _WHOLE)

    def _layers(self, index: int, bucket: Bucket, adapted: bool = False) -> Graph:
        plan = self._plan
        piece = self._plan.groups[index]

        def layers(
            caches: Sequence[Array],
            weights: Sequence[Array],
            packed: Array,
            rope_tables: Sequence[Array],
            x: Array,
            low_ranks: LowRanks | None,
        ) -> Any:
            ops = XlaOps(plan, piece, weights, low_ranks)
            ops.batch = bucket.unpack(packed)
            ops.caches = dict(zip(piece.caches, caches, strict=True))
            ops.rope_tables = {
                rope: table.at[ops.batch.positions].get(mode="clip")
                for rope, table in zip(piece.ropes, rope_tables, strict=True)
            }
            x = ops.run(x, plan.dtype)
            return list(ops.caches.values()), x, ops.routed

        table_shapes = [(plan.max_model_len, 2, len(rope.frequencies)) for rope in piece.ropes]
        arguments = (
            [self.caches[layer] for layer in piece.caches],
            self._weights(piece),
            self._packed(bucket),
            [self._abstract(shape, np.float32) for shape in table_shapes],
            self._hidden(bucket.tokens),
            self._low_ranks(piece, bucket.tokens) if adapted else None,
        )
        name = graph_name(f"layers {index}", bucket.tokens, adapted)
        return self._graph(name, layers, arguments, (_SPLIT, _WHOLE, _WHOLE), donated=(0,))

    def _pick(self, bucket: Bucket) -> Graph:
        """Select the sampled tokens. All buckets give one shape, so all share the head's graphs."""

        def pick(packed: Array, x: Array) -> Array:
            return x.at[bucket.unpack(packed).sampled].get(mode="clip")

        arguments = self._packed(bucket), self._hidden(bucket.tokens)
        return self._graph(f"pick {bucket.tokens}", pick, arguments, _WHOLE)

    def _head(self, piece: Piece, rows: int, adapted: bool = False) -> Graph:
        def head(weights: Sequence[Array], x: Array, low_ranks: LowRanks | None) -> Any:
            ops = XlaOps(self._plan, piece, weights, low_ranks)
            return ops.run(x[:rows], np.float32)

        arguments = (
            self._weights(piece),
            self._hidden(self._plan.logit_buckets[-1]),
            self._low_ranks(piece, rows) if adapted else None,
        )
        return self._graph(graph_name("head", rows, adapted), head, arguments, _LOGITS)

    def _select(self, name: str, values: jax.ShapeDtypeStruct) -> Graph:
        """Take the tokens of one adapter from a run with the tensors that it replaces."""

        def select(is_own: Array, own: Array, others: Array) -> Array:
            return jnp.where(is_own[:, None], own, others)

        arguments = self._abstract(values.shape[:1], np.bool_), values, values
        return self._graph(name, select, arguments, values.sharding.spec)

    def _slots(self, name: str, piece: Piece) -> Iterator[Graph]:
        """The graphs that make the factors of all slots, and that write one slot's in place."""
        slots = self._plan.max_loras

        def empty() -> Any:
            shapes = self._plan.factors(piece, slots)
            return jax.tree.map(lambda one: jnp.zeros(one.shape, one.dtype), shapes)

        def fill(factors: Any, own: Any, index: Array) -> Any:
            def write(whole: Array, part: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, part, index[0], 0)

            return jax.tree.map(write, factors, own)

        yield self._graph(f"{name} empty slots", empty, (), _SPLIT)
        index = self._abstract((self._plan.devices,), np.int32, _SPLIT)
        arguments = self._factors(piece, slots), self._factors(piece, slots=1), index
        yield self._graph(f"{name} fill slot", fill, arguments, _SPLIT, donated=(0,))

    def _graph(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        results: Any,
        donated: tuple[int, ...] = (),
    ) -> Graph:
        # By default a TPU multiplies float32 as bfloat16.
        precision = "highest" if self._plan.dtype == np.float32 else "default"
        on_each_device = jax.shard_map(
            jax.default_matmul_precision(precision)(function),
            mesh=self._mesh,
            in_specs=jax.tree.map(lambda argument: argument.sharding.spec, arguments),
            out_specs=results,
            check_vma=False,  # Pallas kernels do not say what varies between devices.
        )
        jitted = jax.jit(on_each_device, donate_argnums=donated, compiler_options=_OPTIONS)
        return Graph(name, jitted, arguments)

    def _cache(self, layer: int, size: CacheSize) -> jax.ShapeDtypeStruct:
        plan = self._plan
        blocks = size.num_window_blocks if plan.is_in_window_pool(layer) else size.num_blocks
        shape = plan.devices * blocks, plan.block_size, *plan.caches[layer].token_shape
        return self._abstract(shape, plan.cache_dtype, _SPLIT)

    def _weights(self, piece: Piece) -> list[jax.ShapeDtypeStruct]:
        return [
            self._abstract((self._plan.devices * rows, *inputs), dtype, _SPLIT)
            for (rows, *inputs), dtype in map(self._plan.stored, piece.parameters)
        ]

    def _factors(self, piece: Piece, slots: int) -> Any:
        shapes = self._plan.factors(piece, slots * self._plan.devices)
        return jax.tree.map(lambda one: self._abstract(one.shape, one.dtype, _SPLIT), shapes)

    def _low_ranks(self, piece: Piece, tokens: int) -> LowRanks:
        tiles = self._abstract((1 + tokens, 3), np.int32)
        slots = self._abstract((tokens,), np.int32) if piece.top_k else None
        return LowRanks(tiles, slots, self._factors(piece, self._plan.max_loras))

    def _packed(self, bucket: Bucket) -> jax.ShapeDtypeStruct:
        return self._abstract((bucket.size,), np.int32)

    def _hidden(self, tokens: int) -> jax.ShapeDtypeStruct:
        return self._abstract((tokens, self._plan.model.shape.hidden), self._plan.dtype)

    def _abstract(
        self, shape: tuple[int, ...], dtype: Any, spec: P = _WHOLE
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, spec))
