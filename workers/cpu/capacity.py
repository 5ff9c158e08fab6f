"""How large a KV cache this machine, or this container, has memory for."""

from samplepool.workers.capacity import blocks_in_room
from samplepool.workers.cpu.kernels.attention import BLOCK_SIZE, head_bytes
from samplepool.workers.host_memory import free_memory
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.ops_log import OpsLog

_CACHE_SHARE = 0.25  # Of the free memory, for all of a pool's shards on the node.


def count_blocks(spec: ShardSpec, stage: OpsLog, weight_bytes: int) -> int:
    """The cache's blocks, block 0 included. A block takes memory only once it has been used.

    `weight_bytes` is what this stage has yet to load on this node.
    """
    caches = stage.caches.values()
    block_bytes = sum(own.kv_heads * sum(head_bytes(own.head_dim, own.value_dim)) for own in caches)
    return blocks_in_memory(spec, BLOCK_SIZE, max(block_bytes, 1), weight_bytes)


def blocks_in_memory(spec: ShardSpec, block_size: int, block_bytes: int, weight_bytes: int) -> int:
    """The same for any back end that keeps its cache in the node's memory."""
    room = max(free_memory() - weight_bytes, 0) // spec.shards // block_bytes
    return blocks_in_room(spec, block_size, room, _CACHE_SHARE / spec.stages_per_node)
