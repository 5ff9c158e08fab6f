"""How large a KV cache the GPU has memory for, and what to change if it has too little."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.capacity import CacheCosts, CacheSize, size_cache
from samplepool.workers.cuda.target import Target
from samplepool.workers.messages import ShardSpec

_GIB = 2**30
_GRAPH_BYTES = _GIB // 4  # What the driver is allowed for the graphs themselves.
_INTERPRETED_BYTES = _GIB // 3  # The size of the GPU that the interpreter stands for.
_SPREAD = "use more GPUs with tensor_parallel_size or pipeline_parallel_size"
_ADVICE = {
    "weights": ("model", f"its weights do not fit; {_SPREAD}, or stop other users of the GPU"),
    "steps": ("max_num_batched_tokens", f"lower it or max_num_seqs, or {_SPREAD}"),
    "cache": ("gpu_memory_utilization", "lower it, or set a smaller kv_cache_tokens"),
    "adapters": ("max_loras", f"lower it or max_lora_rank, or {_SPREAD}"),
}


class GpuMemory(NamedTuple):
    """In bytes."""

    free: int
    total: int
    step: int  # What the largest step takes while it runs.


def measure_memory(target: Target, run_largest_step: Callable[[], object]) -> GpuMemory:
    if target.device.type != "cuda":
        return GpuMemory(free=_INTERPRETED_BYTES, total=_INTERPRETED_BYTES, step=0)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_largest_step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    step = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    return GpuMemory(free=free, total=total, step=step)


def count_blocks(spec: ShardSpec, memory: GpuMemory, costs: CacheCosts) -> CacheSize:
    """The blocks of each of the cache's pools, block 0 included."""
    # A step's memory counts twice, since graphs have a pool of their own.
    spare = memory.free - 2 * memory.step - _GRAPH_BYTES
    if spec.kv_cache_tokens is None:
        spare -= int((1 - spec.gpu_memory_utilization) * memory.total)
    one_of_each = costs.block_bytes + costs.window_block_bytes
    room = spare - one_of_each
    if room < one_of_each and spec.kv_cache_tokens is None:
        problem = (
            f"no memory is left for a KV cache: with the model loaded, {memory.free / _GIB:.1f} of "
            f"the GPU's {memory.total / _GIB:.1f} GiB are free and a step takes "
            f"{memory.step / _GIB:.1f}; raise it from {spec.gpu_memory_utilization}, lower "
            f"max_num_batched_tokens or max_num_seqs, or {_SPREAD}"
        )
        raise InvalidParameterError("gpu_memory_utilization", problem)
    return size_cache(spec, costs, max(room, 0))


def free_bytes(target: Target) -> int:
    return torch.cuda.mem_get_info()[0] if target.device.type == "cuda" else _INTERPRETED_BYTES


def require_room(target: Target, sizes: Mapping[str, int], step_bytes: int) -> None:
    """Raise InvalidParameterError unless tensors of these sizes, by name, fit beside a step."""
    if sizes and (needed := sum(sizes.values())) > (room := free_bytes(target) - step_bytes):
        problem = (
            f"the tensors that the adapter replaces, such as {max(sizes, key=sizes.__getitem__)}, "
            f"take {needed / _GIB:.1f} GiB, and the GPU has {max(room, 0) / _GIB:.1f} to spare; "
            "lower gpu_memory_utilization or kv_cache_tokens"
        )
        raise InvalidParameterError("source", problem)


@contextmanager
def explaining_out_of_memory(
    what: Literal["weights", "adapters", "steps", "cache"],
) -> Iterator[None]:
    """Turn a lack of memory into an InvalidParameterError that says which option to change."""
    field, advice = _ADVICE[what]
    try:
        yield
    except RuntimeError as error:  # torch's allocator, CUDA and Triton each raise their own kind.
        if "out of memory" not in str(error).lower():
            raise
        raise InvalidParameterError(field, f"the GPU ran out of memory: {advice}") from error
