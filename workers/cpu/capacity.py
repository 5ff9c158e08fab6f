"""How large a KV cache this machine, or this container, has memory for."""

import math
from collections.abc import Iterable

from samplepool._integers import ceil_div
from samplepool.workers.capacity import (
    CacheCosts,
    CacheSize,
    blocks_in_room,
    pooled_window,
    size_cache,
)
from samplepool.workers.cpu.arithmetic import cache_itemsize, layer_product, table_product
from samplepool.workers.cpu.kernels.delta import convolution_bytes, matrix_bytes
from samplepool.workers.cpu.kernels.kv_cache import BLOCK_SIZE, head_bytes
from samplepool.workers.cpu.kernels.matrices.integer_format import GROUP, SCALE_BITS
from samplepool.workers.host_memory import free_memory
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.ops import AttentionLayer, DeltaLayer
from samplepool.workers.models.ops_log import OpsLog
from samplepool.workers.weights.source import WeightSource

_CACHE_SHARE = 0.25  # Of the free memory, for all of a pool's shards on the node.


def loaded_bytes(spec: ShardSpec, model: Architecture, source: WeightSource) -> int:
    """About what one shard's weights will take in memory, in all stages."""
    if not spec.quantization:
        return source.nbytes // spec.shards
    bits = 0
    for weight in set(model.log().weights):
        is_table = weight.shape[0] == model.shape.vocab_size
        product = table_product(spec) if is_table else layer_product(spec, weight.is_sensitive)
        *outputs, inputs = weight.read_shape
        groups = math.prod(outputs) * ceil_div(inputs, GROUP)
        bits += groups * (GROUP * product.weight_bits + SCALE_BITS)
    return bits // 8


def size_pools(spec: ShardSpec, stage: OpsLog, weight_bytes: int) -> CacheSize:
    """A block or a state takes memory only once it has been used.

    `weight_bytes` is what this stage has yet to load on this node.
    """
    caches = stage.caches.values()
    window = pooled_window(spec, (cache.window for cache in caches))
    in_window = (cache for cache in caches if window and cache.window == window)
    windowed = _block_bytes(spec, in_window)
    costs = CacheCosts(
        block_size=BLOCK_SIZE,
        block_bytes=bytes_per_block(spec, stage) - windowed + spec.reserved.block_bytes,
        window=window,
        window_block_bytes=windowed,
        state_bytes=sum(map(_state_bytes, stage.states)),
    )
    return size_cache(spec, costs, _room(spec, weight_bytes), _CACHE_SHARE / spec.stages_per_node)


def bytes_per_block(spec: ShardSpec, stage: OpsLog) -> int:
    """What a block's keys and values take on one shard, in all of the stage's layers."""
    return _block_bytes(spec, stage.caches.values())


def blocks_in_memory(spec: ShardSpec, block_size: int, block_bytes: int, weight_bytes: int) -> int:
    """The blocks, block 0 included, of any back end that has one pool in the node's memory."""
    room = _room(spec, weight_bytes) // block_bytes
    return blocks_in_room(spec, block_size, room, _CACHE_SHARE / spec.stages_per_node)


def _room(spec: ShardSpec, weight_bytes: int) -> int:
    return max(free_memory() - weight_bytes - spec.reserved.weight_bytes, 0) // spec.shards


def _block_bytes(spec: ShardSpec, caches: Iterable[AttentionLayer]) -> int:
    itemsize = cache_itemsize(spec)
    return sum(x.kv_heads * sum(head_bytes(x.head_dim, x.value_dim, itemsize)) for x in caches)


def _state_bytes(layer: DeltaLayer) -> int:
    inputs = sum(convolution_bytes(len(taps.rows), taps.shape[-1]) for taps in layer.convolutions)
    return inputs + len(layer.key_head_of) * matrix_bytes(layer.key_dim, layer.value_dim)
