"""How large a KV cache this machine, or this container, has memory for."""

import contextlib
from pathlib import Path

import psutil

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cpu.attention import BLOCK_SIZE, head_bytes
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.architecture import Architecture

_CACHE_SHARE = 0.25  # Of the free memory, for all of a pool's shards on the node.
# A container's limit, and the entry of memory.stat for what it cannot reclaim: cgroup 2, then 1.
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)


def count_blocks(spec: ShardSpec, model: Architecture, layers: int, weight_bytes: int) -> int:
    """The cache's blocks, block 0 included. A block takes memory only once it has been used.

    `weight_bytes` is what this stage has yet to load on this node.
    """
    layer_bytes = len(model.heads.keys) * sum(head_bytes(model.shape.head_dim))
    left = max(_free_memory() - weight_bytes, 0)
    room = left // spec.shards // (layers * layer_bytes)
    if spec.kv_cache_tokens is None:
        all_rows = spec.max_num_seqs * -(-spec.max_model_len // BLOCK_SIZE)
        return 1 + max(min(all_rows, int(room * _CACHE_SHARE / spec.crowd)), 1)
    if spec.kv_cache_tokens > room * BLOCK_SIZE:
        problem = f"{spec.kv_cache_tokens} is more than the {room * BLOCK_SIZE} that fit in memory"
        raise InvalidParameterError("kv_cache_tokens", problem)
    return 1 + -(-spec.kv_cache_tokens // BLOCK_SIZE)


def _free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for limit_file, used_name in _CGROUP_FILES:
        with contextlib.suppress(OSError, KeyError, ValueError):  # Absent, or the limit is "max".
            stat = limit_file.with_name("memory.stat").read_text()
            used = dict(line.split() for line in stat.splitlines())[used_name]
            free = min(free, int(limit_file.read_text()) - int(used))
    return max(free, 0)
