"""Settle what `auto` means for a group of replicas, from what the connected cluster has."""

import logging
import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager, TPUAcceleratorManager
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool")

Nodes = Mapping[str, Mapping[str, float]]  # Each node's resources, by its id.

RESOURCES = {"cuda": "GPU", "tpu": "TPU"}
_ACCELERATORS = {"auto": ("cuda", "tpu"), "torch": ("cuda",), "jax": ("tpu",), "vllm": ("cuda",)}
_USUAL_CHIPS = 4  # On each host of a slice.
_CHIP_COUNTS = (1, 2, 4, 8)  # What one process can be given.
_PROBE_SECONDS = 120


def settle(config: PoolConfig, own_ray: bool) -> PoolConfig:
    """A copy that names its device and back end, and reserves its accelerators."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    per_shard, reserved = config.devices_per_shard or 1, dict(config.resources_per_shard or {})
    backend = "jax" if per_shard > 1 else config.backend
    device = _best_device(config, backend, nodes) if config.device == "auto" else config.device
    backend = backend if backend != "auto" else "jax" if device == "tpu" else "torch"
    if resource := RESOURCES.get(device):
        sizes = Counter(_chips(config, resource, nodes).values())
        if device == "tpu":
            per_shard = _chips_per_shard(config, sizes)
        if sizes or not (device == "cuda" and backend == "torch" and interprets_triton()):
            reserved.setdefault(resource, per_shard)
            needed, present = _needed(config, device, per_shard), sum(sizes.elements())
            if own_ray and needed > present:  # It will never grow.
                wanted = f"{needed:g} {resource}{'' if needed == 1 else 's'}"
                shortage = f"{device} needs {wanted} here, and this machine has {present}"
                raise InvalidParameterError("device", shortage)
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
        return "the vLLM that is installed needs a GPU, and the pool has none; see docs/vllm.md"
    return None


def count_chips(device: str) -> int:
    """Those of this machine. A node may claim a resource that it does not have."""
    manager = NvidiaGPUAcceleratorManager if device == "cuda" else TPUAcceleratorManager
    return int(manager.get_current_node_num_accelerators())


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
        return missing_build_tool()
    return None


def missing_build_tool() -> str | None:
    """Triton compiles a C module before it can launch a kernel."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers; install python3-dev"
    return None


def _chips(config: PoolConfig, resource: str, nodes: Nodes) -> dict[str, int]:
    """How many each node has, of the nodes that `resources_per_shard` leaves to a shard."""
    wanted = {resource, *(config.resources_per_shard or ())}
    return {node: int(has[resource]) for node, has in nodes.items() if all(map(has.get, wanted))}


def _best_device(config: PoolConfig, backend: str, nodes: Nodes) -> str:
    """It goes by what the cluster has and not by what is free, since tokens follow the device."""
    for device in _ACCELERATORS[backend]:
        sizes = _chips(config, RESOURCES[device], nodes)
        if not sizes:
            continue
        real, problem = _probe(max(sizes, key=sizes.__getitem__), device)
        if real and not (problem := problem or _misfit(config, device, Counter(sizes.values()))):
            return device
        if real:
            logger.warning("Not using the %ss: %s", RESOURCES[device], problem)
    return "cpu"


def _misfit(config: PoolConfig, device: str, hosts: Counter[int]) -> str | None:
    try:
        per_shard = _chips_per_shard(config, hosts) if device == "tpu" else 1
    except InvalidParameterError as error:
        return str(error)
    needed, present = _needed(config, device, per_shard), sum(hosts.elements())
    return f"{needed:g} are needed, and there are {present}" if needed > present else None


def _examine(device: str) -> tuple[bool, str | None]:
    return (True, obstacle(device)) if count_chips(device) else (False, None)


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


def _chips_per_shard(config: PoolConfig, hosts: Counter[int]) -> int:
    """As few actors as the hosts allow, since each host takes one."""
    chips, sizes = config.tensor_parallel_size, sorted(hosts or [_USUAL_CHIPS])
    fitting = [min(size, chips) for size in sizes if size >= chips or chips % size == 0]
    count = config.devices_per_shard or max(fitting, default=0)
    if count not in _CHIP_COUNTS:
        option = "devices_per_shard" if config.devices_per_shard else "tensor_parallel_size"
        hosts_have = " or ".join(map(str, sizes))
        problem = f"should be 1, 2, 4 or 8 chips of a TPU host, or whole hosts of {hosts_have}"
        raise InvalidParameterError(option, problem)
    if count < chips and count < min(hosts, default=0):
        problem = f"a replica of several actors takes whole hosts, which have {sizes[0]} chips"
        raise InvalidParameterError("devices_per_shard", f"{problem}; leave it out")
    if (config.resources_per_shard or {}).get("TPU", count) != count:
        problem = f"a shard reserves the {count} TPU chips that it drives; leave TPU out"
        raise InvalidParameterError("resources_per_shard", problem)
    return count


def _needed(config: PoolConfig, device: str, per_shard: int) -> float:
    """The chips that the group has to find before the pool starts."""
    replicas = config.min_replicas or config.data_parallel_size
    shards = config.tensor_parallel_size // per_shard * config.pipeline_parallel_size * replicas
    return shards * (config.resources_per_shard or {}).get(RESOURCES[device], per_shard)
