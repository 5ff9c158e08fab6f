"""Resolve what `auto` means for a group of replicas, from what the connected cluster has."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.replicas.nodes import alive_nodes
from samplepool.cluster.runtime.calls import last_line
from samplepool.cluster.runtime.ray_internals import count_accelerators
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.description import BackendDescription
from samplepool.workers.registry import find_backend, matching_backends

logger = logging.getLogger("samplepool")

RAY_RESOURCES = {"cuda": "GPU", "tpu": "TPU"}  # For each device that is an accelerator.
_USUAL_CHIPS = 4  # On each host of a TPU slice.
_CHIP_COUNTS = (1, 2, 4, 8)  # What one process can be given.
_PROBE_SECONDS = 120
_GPU_STEP_TOKENS = 4096  # A GPU needs far more tokens than a CPU to reach its full speed.


class Probe(NamedTuple):
    """What a machine says of one kind of accelerator."""

    is_present: bool  # A node may claim a resource that it does not have.
    problem: str | None  # Why those that are present cannot be used.


def resolve_hardware(config: PoolConfig, own_ray: bool) -> PoolConfig:
    """A copy that names its device and back end, and reserves its accelerators."""
    config = _with_gpus_as_resource(config)
    device = best_device(config, {}) if config.device == "auto" else config.device
    backend = _backends(config, device)[0]
    if config.adapter_slots and not backend.has_adapters:
        lack = f"backend {backend.name} has no adapters"
        raise InvalidParameterError("max_loras", f"{lack}; merge one, and use update_weights")
    _refuse_shards_on_one_gpu(config, device)
    per_shard = config.devices_per_shard or 1
    resources = dict(config.resources_per_shard or {})
    if resource := RAY_RESOURCES.get(device):
        chips_by_host = list(_chips_by_node(config, device).values())
        if device == "tpu":
            per_shard = _tpu_chips_per_shard(config, chips_by_host)
        if chips_by_host or not backend.emulates_device():
            resources.setdefault(resource, per_shard)
            if own_ray:  # Unlike a cluster, it will never grow.
                _require_chips(config, device, per_shard, sum(chips_by_host))
    if own_ray and (problem := backend.install_problem(device)):
        raise InvalidParameterError("backend", problem)
    resolved: dict[str, object] = {
        "device": device,
        "backend": backend.name,
        "devices_per_shard": per_shard,
        "resources_per_shard": resources or None,
    }
    is_real_gpu = device == "cuda" and not backend.emulates_device()
    if is_real_gpu and "max_num_batched_tokens" not in config.model_fields_set:
        resolved["max_num_batched_tokens"] = _GPU_STEP_TOKENS
    return config.model_copy(update=resolved)


def _with_gpus_as_resource(config: PoolConfig) -> PoolConfig:
    if not config.gpus_per_shard:
        return config
    resources = {**(config.resources_per_shard or {}), "GPU": config.gpus_per_shard}
    return config.model_copy(update={"resources_per_shard": resources, "gpus_per_shard": None})


def _refuse_shards_on_one_gpu(config: PoolConfig, device: str) -> None:
    """In one bundle, Ray would pack a stage's fractions onto one GPU, where NCCL cannot run."""
    share = (config.resources_per_shard or {}).get("GPU", 1)
    is_real_gpu = device == "cuda" and not _backends(config, device)[0].emulates_device()
    if is_real_gpu and share < 1 < config.shards and config.placement_group is None:
        problem = "below 1 with tensor_parallel_size needs a placement_group, with a bundle a GPU"
        raise InvalidParameterError("gpus_per_shard", problem)


def probe_here(device: str) -> Probe:
    if not count_accelerators(device):
        return Probe(is_present=False, problem=None)
    return Probe(is_present=True, problem=find_backend("auto", device).accelerator_problem())


def _backends(config: PoolConfig, device: str) -> list[BackendDescription]:
    per_shard = config.devices_per_shard or 1
    return matching_backends(config.backend, device, devices_per_shard=per_shard)


def best_device(config: PoolConfig, model_problems: Mapping[str, str]) -> str:
    """It goes by what the cluster has and not by what is free, since tokens follow the device.

    `model_problems` tells why some devices cannot run the model.
    """
    config = _with_gpus_as_resource(config)
    backends = _backends(config, "auto")
    for device, resource in RAY_RESOURCES.items():
        chips = _chips_by_node(config, device)
        if not chips or not any(device in backend.extras for backend in backends):
            continue
        probe = _probe_node(max(chips, key=chips.__getitem__), device)
        if not probe.is_present:
            continue
        problem = model_problems.get(device) or probe.problem
        problem = problem or _why_it_does_not_fit(config, device, list(chips.values()))
        if not problem:
            return device
        logger.warning("Not using the %ss: %s", resource, problem)
    return "cpu"


def _chips_by_node(config: PoolConfig, device: str) -> dict[str, int]:
    """How many each node has, of the nodes that `resources_per_shard` leaves to a shard."""
    resource = RAY_RESOURCES[device]
    needed = {resource, *(config.resources_per_shard or ())}
    return {
        node_id: int(node["Resources"][resource])
        for node_id, node in alive_nodes().items()
        if all(node["Resources"].get(name) for name in needed)
    }


def _probe_node(node_id: str, device: str) -> Probe:
    # The worker ends afterwards, and takes its hold on the device along.
    task: Any = ray.remote(max_calls=1, num_cpus=0)(probe_here)
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    try:
        reply = task.options(scheduling_strategy=there).remote(device)
        probe: Probe = ray.get(reply, timeout=_PROBE_SECONDS)
    except RayError as error:
        return Probe(is_present=True, problem=f"their node could not be asked: {last_line(error)}")
    return probe


def _why_it_does_not_fit(config: PoolConfig, device: str, chips_by_host: list[int]) -> str | None:
    try:
        per_shard = _tpu_chips_per_shard(config, chips_by_host) if device == "tpu" else 1
    except InvalidParameterError as error:
        return str(error)
    needed = _chips_needed(config, device, per_shard)
    present = sum(chips_by_host)
    return f"{needed:g} are needed, and there are {present}" if needed > present else None


def _require_chips(config: PoolConfig, device: str, per_shard: int, present: int) -> None:
    needed = _chips_needed(config, device, per_shard)
    if needed > present:
        wanted = f"{needed:g} {RAY_RESOURCES[device]}{'' if needed == 1 else 's'}"
        problem = f"{device} needs {wanted} here, and this machine has {present}"
        raise InvalidParameterError("device", problem)


def _chips_needed(config: PoolConfig, device: str, per_shard: int) -> float:
    """The chips that the group has to find before the pool starts."""
    replicas = config.fewest_replicas
    shards = config.tensor_parallel_size // per_shard * config.pipeline_parallel_size * replicas
    return shards * (config.resources_per_shard or {}).get(RAY_RESOURCES[device], per_shard)


def _tpu_chips_per_shard(config: PoolConfig, chips_by_host: list[int]) -> int:
    """As many as the hosts allow, since each host takes one actor."""
    wanted = config.tensor_parallel_size
    host_sizes = sorted(set(chips_by_host or [_USUAL_CHIPS]))
    fitting = [min(size, wanted) for size in host_sizes if size >= wanted or wanted % size == 0]
    count = config.devices_per_shard or max(fitting, default=0)
    if count not in _CHIP_COUNTS:
        option = "devices_per_shard" if config.devices_per_shard else "tensor_parallel_size"
        sizes = " or ".join(map(str, host_sizes))
        problem = f"should be 1, 2, 4 or 8 chips of a TPU host, or whole hosts of {sizes}"
        raise InvalidParameterError(option, problem)
    if count < wanted and count < min(chips_by_host, default=0):
        problem = f"a replica of several actors takes whole hosts, which have {host_sizes[0]} chips"
        raise InvalidParameterError("devices_per_shard", f"{problem}; leave it out")
    if (config.resources_per_shard or {}).get("TPU", count) != count:
        problem = f"a shard reserves the {count} TPU chips that it drives; leave TPU out"
        raise InvalidParameterError("resources_per_shard", problem)
    return count
