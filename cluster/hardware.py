"""Settle what `auto` means for a group of replicas, from what the connected cluster has."""

import logging
import os
from collections import Counter
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager, TPUAcceleratorManager
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

RESOURCES = {"cuda": "GPU", "tpu": "TPU"}
_ACCELERATORS = {"auto": ("cuda", "tpu"), "torch": ("cuda",), "jax": ("tpu",), "vllm": ("cuda",)}
_USUAL_CHIPS = 4  # On each host of a slice.
_PROBE_SECONDS = 120


def settle(config: PoolConfig, own_ray: bool) -> PoolConfig:
    """A copy that names its device and back end, and reserves its accelerators."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    device = _best_device(config, nodes) if config.device == "auto" else config.device
    backend = config.backend if config.backend != "auto" else "jax" if device == "tpu" else "torch"
    per_shard = config.devices_per_shard or 1
    reserved = dict(config.resources_per_shard or {})
    if resource := RESOURCES.get(device):
        sizes = Counter(int(node[resource]) for node in nodes.values() if node.get(resource))
        if device == "tpu" and not config.devices_per_shard:
            per_shard = _chips_per_shard(config.tensor_parallel_size, sizes)
        if sizes or not (device == "cuda" and backend == "torch" and interprets_triton()):
            reserved.setdefault(resource, per_shard)
            if own_ray:  # It will never grow.
                _refuse_too_few(config, device, sum(sizes.elements()), per_shard, reserved)
    if backend == "vllm" and own_ray and (problem := vllm_obstacle(device)):
        raise InvalidParameterError("backend", problem)
    chosen = {"device": device, "backend": backend, "devices_per_shard": per_shard}
    return config.model_copy(update={**chosen, "resources_per_shard": reserved or None})


def interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def vllm_obstacle(device: str) -> str | None:
    """Why this process could not run vLLM's models on the device."""
    if not find_spec("vllm"):
        return "vLLM is not installed; from a clone, run pip install '.[vllm]'"
    builds = metadata.distributions(name="vllm")
    if device == "cpu" and any(not build.version.endswith("cpu") for build in builds):
        return "the vLLM that is installed needs a GPU, and none is in use; see docs/vllm.md"
    return None


def has_chips(device: str) -> bool:
    """A node may claim a resource that it does not have."""
    manager = NvidiaGPUAcceleratorManager if device == "cuda" else TPUAcceleratorManager
    return bool(manager.get_current_node_num_accelerators())


def obstacle(device: str) -> str | None:
    """Why this machine's chips cannot be used. It leaves a TPU free for whoever comes next."""
    packages = ("torch", "triton") if device == "cuda" else ("jax", "libtpu")
    if missing := [name for name in packages if not find_spec(name)]:
        return f"{missing[0]} is not installed; from a clone, run pip install '.[{device}]'"
    if device == "cuda":
        import torch

        if not torch.cuda.is_available():
            return f"torch {torch.__version__} cannot reach them"
        if torch.cuda.get_device_capability() < (8, 0):
            return "they are older than compute capability 8.0"
    return None


def _best_device(config: PoolConfig, nodes: dict[str, dict[str, float]]) -> str:
    """It goes by what the cluster has and not by what is free, since tokens follow the device."""
    for device in _ACCELERATORS[config.backend]:
        sizes = {node: has.get(RESOURCES[device], 0) for node, has in nodes.items()}
        if not any(sizes.values()):
            continue
        real, problem = _probe(max(sizes, key=sizes.__getitem__), device)
        needed = _shards_at_start(config)
        if real and not problem and sum(sizes.values()) < needed:
            problem = f"{needed} are needed, and there are {sum(sizes.values()):g}"
        if real and not problem:
            return device
        if real:
            logger.warning("Not using the %ss: %s", RESOURCES[device], problem)
    return "cpu"


def _examine(device: str) -> tuple[bool, str | None]:
    return (True, obstacle(device)) if has_chips(device) else (False, None)


def _probe(node: str, device: str) -> tuple[bool, str | None]:
    """Whether the node really has such chips, and why it cannot use them."""
    # The worker ends afterwards, and takes its hold on the device along.
    task: Any = ray.remote(max_calls=1, num_cpus=0)(_examine)
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        found: tuple[bool, str | None] = ray.get(
            task.options(scheduling_strategy=there).remote(device), timeout=_PROBE_SECONDS
        )
    except RayError as error:
        return True, f"their node could not be asked: {str(error).strip().splitlines()[-1]}"
    return found


def _chips_per_shard(chips: int, hosts: Counter[int]) -> int:
    """As few actors as the hosts allow, since each host takes one."""
    fitting = [size for size in hosts or [_USUAL_CHIPS] if size >= chips or chips % size == 0]
    if not fitting:
        sizes = " or ".join(map(str, sorted(hosts or [_USUAL_CHIPS])))
        problem = f"{chips} chips do not make whole TPU hosts, which have {sizes}"
        raise InvalidParameterError("tensor_parallel_size", problem)
    return min(max(fitting), chips)


def _shards_at_start(config: PoolConfig) -> int:
    replicas = config.min_replicas or config.data_parallel_size
    return config.tensor_parallel_size * config.pipeline_parallel_size * replicas


def _refuse_too_few(
    config: PoolConfig, device: str, present: int, per_shard: int, reserved: dict[str, float]
) -> None:
    resource = RESOURCES[device]
    needed = _shards_at_start(config) / per_shard * reserved[resource]
    if needed > present:
        problem = f"{device} needs {needed:g} {resource}s here, and this machine has {present}"
        raise InvalidParameterError("device", problem)
