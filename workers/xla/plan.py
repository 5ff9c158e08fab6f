"""Every shape that a model takes on a mesh. Working them out needs no device and no weights."""

import math
from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samplepool._integers import ceil_div, round_up
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.xla.padded import padded_width
from samplepool.workers.capacity import CacheCosts, pooled_window
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.split import Split
from samplepool.workers.xla import pallas, pieces
from samplepool.workers.xla.batch import Bucket
from samplepool.workers.xla.cache import CacheLayout
from samplepool.workers.xla.lora import RANK_STEP, XlaFactors
from samplepool.workers.xla.pieces import Parameter, Piece
from samplepool.workers.xla.split import EvenSplit

_LEAST_BUCKET = 16
_FREE_PADDING = 256  # Up to about this many tokens, a TPU waits for the weights in any case.
_TPU_LAYERS = 4  # In one graph. Fewer compile sooner, and cost the host more calls a step.
_CPU_BLOCK_SIZE = 32
# XLA's CPU library picks its order of summing by how a matrix's width divides into these.
_CPU_COLUMNS = 64


class XlaPlan:
    """One stage's pieces, KV cache layout and batch sizes, for the devices that the spec asks for.

    It takes the content of config.json and the names of the checkpoint's tensors. Raises
    InvalidParameterError for a model, a dtype or a length that this back end cannot run.
    """

    def __init__(
        self, spec: ShardSpec, config: Mapping[str, Any], names: Set[str], stage: int = 0
    ) -> None:
        self.on_tpu = spec.device == "tpu"
        self.dtype = _dtype(spec)
        self.devices = spec.shards * spec.devices
        self.max_model_len = spec.max_model_len
        self.max_loras = spec.max_loras
        self._rank_steps = ceil_div(spec.max_lora_rank, RANK_STEP)

        # The model as each device sees it.
        splits = [EvenSplit(rank, self.devices) for rank in range(self.devices)]
        views = [architecture_for(config)(config, names, split) for split in splits]
        self.model = views[0]
        shape = self.model.shape
        self.vocabulary_rows = padded_width(shape.vocab_size, self.devices) // self.devices
        for view, split in zip(views, splits, strict=True):
            view.vocabulary = split.part(shape.vocab_size, self.vocabulary_rows)
        self.top_k = pieces.layers(views[:1], range(shape.layers), self.vocabulary_rows).top_k
        self.layers = self.model.stage_layers(stage, spec.stages)

        most_rows = spec.max_num_seqs
        if self.on_tpu:
            most_rows = pallas.most_rows(spec.max_num_seqs, spec.max_num_batched_tokens)
        self._plan_pieces(views)
        self._plan_cache(architecture_for(config)(config, names, Split()), most_rows)
        self.window = pooled_window(spec, (layout.window for layout in self.caches.values()))
        self._plan_buckets(spec, most_rows)

    @property
    def cache_costs(self) -> CacheCosts:
        """On one device."""
        sizes = {False: 0, True: 0}
        for layer, layout in self.caches.items():
            values = self.block_size * math.prod(layout.token_shape)
            sizes[self.is_in_window_pool(layer)] += values * self.cache_dtype.itemsize
        return CacheCosts(self.block_size, sizes[False], self.window, sizes[True])

    @property
    def weight_bytes(self) -> int:
        """On one device."""
        stored = map(self.stored, self.parameters)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in stored)

    @property
    def adapter_bytes(self) -> int:
        """The factors of all the slots, on one device."""
        adapted = filter(None, (*self.groups, self.head))
        factors = [self.factors(piece, self.max_loras) for piece in adapted]
        return sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(factors))

    def is_in_window_pool(self, layer: int) -> bool:
        return self.window is not None and self.caches[layer].window == self.window

    def factors(self, piece: Piece, slots: int) -> list[XlaFactors | None]:
        """The shapes and types of each parameter's factors on a device.

        A vector has none, and nor has a matrix that they are merged into.
        """
        return [
            self._factors(parameter, slots)
            if parameter.inputs and parameter not in piece.merged
            else None
            for parameter in piece.parameters
        ]

    def stored(self, parameter: Parameter) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of a device's part. Gains, biases and routers are always float32."""
        rows = self.padded_rows(parameter.rows) if parameter.inputs else parameter.rows
        is_rounded = parameter.inputs and not parameter.is_router
        dtype = self.dtype if is_rounded else np.dtype(np.float32)
        return (*parameter.stack_shape, rows, *parameter.inputs), dtype

    def padded_rows(self, rows: int) -> int:
        """Those of a matrix, as it is multiplied."""
        return rows if self.on_tpu else round_up(rows, _CPU_COLUMNS)

    def _factors(self, parameter: Parameter, slots: int) -> XlaFactors:
        (*stack, rows, inputs), dtype = self.stored(parameter)
        ranks = slots, *stack, self._rank_steps, RANK_STEP
        return XlaFactors(
            down=jax.ShapeDtypeStruct((*ranks, inputs), dtype),
            up=jax.ShapeDtypeStruct((*ranks, rows), dtype),
            steps=jax.ShapeDtypeStruct((slots,), np.int32),
        )

    def _plan_pieces(self, views: list[Architecture]) -> None:
        layers = self.layers
        most = _TPU_LAYERS if self.on_tpu else 1
        size = max(size for size in range(1, most + 1) if len(layers) % size == 0)
        self.groups = [
            pieces.layers(views, range(first, first + size), self.vocabulary_rows)
            for first in layers[::size]
        ]
        self.ropes = list(dict.fromkeys(rope for group in self.groups for rope in group.ropes))
        self.routers = sum(one.is_router for group in self.groups for one in group.parameters)
        is_first = layers.start == 0
        is_last = layers.stop == self.model.shape.layers
        self.embedding = pieces.embedding(views, self.vocabulary_rows) if is_first else None
        self.head = pieces.head(views, self.vocabulary_rows) if is_last else None
        own_pieces = filter(None, (self.embedding, *self.groups, self.head))
        used = (parameter for piece in own_pieces for parameter in piece.parameters)
        self.parameters = list(dict.fromkeys(used))  # So a tied embedding is listed once.

    def _plan_cache(self, unsplit: Architecture, most_rows: int) -> None:
        seen = {layer: own for group in self.groups for layer, own in group.caches.items()}
        itemsize = self.dtype.itemsize
        if self.on_tpu:
            self.caches = {layer: CacheLayout.for_tpu(own, itemsize) for layer, own in seen.items()}
            self.block_size = pallas.block_size(most_rows, self.max_model_len)
            self.span = pallas.span(self.block_size, itemsize)
        else:
            whole = pieces.layers([unsplit], self.layers, self.vocabulary_rows).caches
            self.caches = {
                layer: CacheLayout.for_cpu(own, whole[layer][0]) for layer, own in seen.items()
            }
            self.block_size = _CPU_BLOCK_SIZE
            self.span = self.max_model_len
        # To update bfloat16 on the CPU, XLA would convert the whole cache to float32 and back.
        as_bits = self.dtype == jnp.bfloat16 and not self.on_tpu
        self.cache_dtype = np.dtype(np.uint16) if as_bits else self.dtype

    def _plan_buckets(self, spec: ShardSpec, most_rows: int) -> None:
        self.logit_buckets = _sizes(min(spec.max_logits, spec.max_num_batched_tokens))
        blocks = ceil_div(spec.max_model_len, self.block_size)
        self.buckets = [
            Bucket(
                tokens=tokens,
                rows=min(tokens, most_rows),
                logits=self.logit_buckets[-1],
                blocks=blocks,
                has_window_pool=self.window is not None,
            )
            for tokens in _sizes(spec.max_num_batched_tokens)
        ]


def _dtype(spec: ShardSpec) -> np.dtype[Any]:
    usual = "bfloat16" if spec.device == "tpu" else "float32"
    if spec.dtype not in ("auto", "float32", "bfloat16"):
        problem = f"the jax back end has no {spec.dtype}; choose auto, bfloat16 or float32"
        raise InvalidParameterError("dtype", problem)
    return np.dtype(usual if spec.dtype == "auto" else spec.dtype)


def _sizes(most: int) -> list[int]:
    """Powers of two, and from where padding costs time also the sizes halfway between them."""
    sizes = []
    size = _LEAST_BUCKET
    while size < most:
        sizes += [size, size * 3 // 2] if size >= _FREE_PADDING else [size]
        size *= 2
    last = round_up(most, _LEAST_BUCKET)
    return [*(size for size in sizes if size < last), last]
