"""How large a KV cache the devices have room for. It is worked out before anything is loaded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from samplepool._integers import ceil_div
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.capacity import CacheSize, size_cache
from samplepool.workers.host_memory import free_memory
from samplepool.workers.messages import ShardSpec
from samplepool.workers.xla.plan import XlaPlan

_LIVE_ARRAYS = 8  # A step holds at most this many the size of its logits, or of its widest layer.
_CPU_SHARE = 0.25
_CPU_TOKENS = 32_768  # By default. XLA takes a cache's memory at once, used or not.


def count_blocks(
    spec: ShardSpec, plan: XlaPlan, devices: Sequence[Any], sampler_bytes: int
) -> CacheSize:
    """The blocks of each pool on each of this shard's devices, block 0 included."""
    needed = plan.weight_bytes + plan.adapter_bytes + sampler_bytes + working_bytes(plan)
    if plan.on_tpu:
        free = min(_free(device.memory_stats(), spec.gpu_memory_utilization) for device in devices)
    else:
        free = free_memory() // plan.devices
    costs = plan.cache_costs
    one_block = costs.block_bytes + costs.window_block_bytes
    room = free - needed - one_block
    if room < one_block:
        raise InvalidParameterError("model", _too_large(plan, needed, free))
    if plan.on_tpu:
        return size_cache(spec, costs, room)
    size = size_cache(spec, costs, room, _CPU_SHARE / spec.stages_per_node)
    if spec.kv_cache_tokens:
        return size
    usual = 1 + ceil_div(max(spec.max_model_len, _CPU_TOKENS), plan.block_size)
    return size._replace(
        num_blocks=min(size.num_blocks, usual), num_window_blocks=min(size.num_window_blocks, usual)
    )


def working_bytes(plan: XlaPlan) -> int:
    """A bound on what a step needs on one device beside weights and cache."""
    shape = plan.model.shape
    logits = plan.logit_buckets[-1] * plan.vocabulary_rows
    widest = max(shape.intermediate, shape.hidden, shape.heads * shape.head_dim)
    for group in plan.groups:
        for parameter in group.parameters:  # A stack takes a row for each of a token's experts.
            rows = max(group.top_k, 1) if parameter.is_stack else 1
            widest = max(widest, rows * math.prod(parameter.inputs))
    rope_tables = plan.max_model_len * sum(2 * len(rope.frequencies) for rope in plan.ropes)
    return 4 * (_LIVE_ARRAYS * max(logits, plan.buckets[-1].tokens * widest) + rope_tables)


def require_room(plan: XlaPlan, devices: Sequence[Any], sizes: Mapping[str, int]) -> None:
    """Raise InvalidParameterError unless an adapter's tensors fit on each chip beside a step."""
    stats = [*filter(None, (device.memory_stats() for device in devices))]  # A CPU has none.
    if not (sizes and stats):
        return
    needed = sum(sizes.values())
    room = min(_free(own, share=1) for own in stats) - working_bytes(plan)
    if needed > room:
        problem = (
            f"the tensors that the adapter replaces, such as {max(sizes, key=sizes.__getitem__)}, "
            f"take {needed / 2**30:.1f} GiB, and a chip has {max(room, 0) / 2**30:.1f} to spare; "
            "lower gpu_memory_utilization or kv_cache_tokens"
        )
        raise InvalidParameterError("source", problem)


def _free(stats: dict[str, int], share: float) -> int:
    return int(stats["bytes_limit"] * share) - stats["bytes_in_use"]


def _too_large(plan: XlaPlan, needed: int, free: int) -> str:
    remedy = "tensor_parallel_size or gpu_memory_utilization"
    return (
        f"needs {needed / 2**30:.1f} GiB on each device, {plan.weight_bytes / 2**30:.1f} of them "
        f"for weights, and {max(free, 0) / 2**30:.1f} GiB are free, which leaves no KV cache; "
        + (f"raise {remedy}, or " if plan.on_tpu else "")
        + "lower max_num_seqs or max_num_batched_tokens"
        + (", or max_loras or max_lora_rank" if plan.max_loras else "")
    )
