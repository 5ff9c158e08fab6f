"""Check the samplers and the model kernels of this machine, or of every node of a cluster."""

import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.checks.shard import check_shard, shard_spec
from samplepool.cluster.replicas.hardware import RESOURCES, count_chips, obstacle
from samplepool.cluster.runtime.session import SESSION
from samplepool.sampling.conformance import suite
from samplepool.sampling.conformance.suite import Verdict
from samplepool.sampling.devices import create_sampler
from samplepool.sampling.errors import InvalidParameterError, needing_extra
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.split import SplitSampler, even_cuts

logger = logging.getLogger("samplepool")

Findings = dict[str, list[Verdict]]  # By the description of what was checked.

_DEVICES = ("auto", "cpu", "cuda", "tpu", "xla", "reference")
_SLICES = 3
_HOST_DEVICES = 2  # For JAX on a CPU.


def check_here(device: str) -> Findings:
    """`auto` is the CPU, and the chips that a pool would use."""
    _refuse_unknown(device)
    if device == "auto":
        findings = check_here("cpu")
        for chips in RESOURCES:
            findings |= _check_if_usable(chips)
        return findings
    if device in ("tpu", "xla"):
        return _check_jax(device)
    samplers = {device: create_sampler(device)}
    if device == "cpu":
        from samplepool.sampling.cpu.sampler import CpuSampler

        samplers[f"cpu in {_SLICES} slices"] = SplitSampler(CpuSampler.of_slice, even_cuts(_SLICES))
    if device != "cuda":
        return _conformance(samplers)

    from samplepool.sampling.cuda.sampler import CudaSampler

    samplers[f"cuda in {_SLICES} slices"] = CudaSampler.in_slices(_SLICES)
    return _conformance(samplers) | {"cuda model": check_shard(shard_spec("cuda", "torch"))}


def check_cluster(address: str, device: str) -> Iterator[tuple[str, Findings]]:
    """Each node's name and findings. The nodes work at the same time."""
    _refuse_unknown(device)
    with SESSION.joined(address):
        nodes = [node for node in ray.nodes() if node["Alive"]]
        if resource := RESOURCES.get(device):
            nodes = [node for node in nodes if node["Resources"].get(resource)]
            if not nodes:
                raise InvalidParameterError("device", f"no node of the cluster has a {resource}")
        replies = {_name(node): _start_checks(node, device) for node in nodes}
        for name, own in replies.items():
            findings: Findings = {}
            for checked, reply in own.items():
                findings |= _await(checked, reply)
            yield name, findings


def _refuse_unknown(device: str) -> None:
    if device not in _DEVICES:
        problem = f"{device!r} is unknown; choose {' or '.join(_DEVICES)}"
        raise InvalidParameterError("device", problem)


def _conformance(samplers: dict[str, Sampler]) -> Findings:
    return {name: list(suite.check(sampler)) for name, sampler in samplers.items()}


def _check_if_usable(device: str) -> Findings:
    if not count_chips(device):
        return {}
    if problem := obstacle(device):
        logger.warning("Not checking the %ss: %s", RESOURCES[device], problem)
        return {}
    return check_here(device)


def _check_jax(device: str) -> Findings:
    with needing_extra("device", "tpu" if device == "tpu" else "jax", "jax", "jaxlib"):
        from samplepool.sampling.xla.sampler import XlaSampler
        from samplepool.workers.xla.devices import open_mesh

    if device == "xla":
        spec = shard_spec("cpu", "jax", _HOST_DEVICES)
    elif chips := count_chips("tpu"):
        spec = shard_spec("tpu", "jax", chips)
    else:
        raise InvalidParameterError("device", "this machine has no TPU; xla checks JAX on its CPU")
    name = f"{device} on {spec.devices} device{'s' if spec.devices > 1 else ''}"
    findings = _conformance({name: XlaSampler(open_mesh(spec, None))})
    return findings | {f"{device} model": check_shard(spec)}


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"


def _start_checks(node: dict[str, Any], device: str) -> dict[str, Any]:
    """A reply for each device, or None for chips that were asked for and are taken."""
    has, free = node["Resources"], available_resources_per_node().get(node["NodeID"], {})
    chips = [name for name, resource in RESOURCES.items() if has.get(resource)]
    replies: dict[str, Any] = {}
    for checked in ["cpu", *chips] if device == "auto" else [device]:
        wanted = {"cuda": {"GPU": 1}, "tpu": {"TPU": has.get("TPU")}}.get(checked, {})
        if any(free.get(resource, 0) < count for resource, count in wanted.items()):
            if device == "auto":
                logger.warning("Not checking %s on %s: it is in use", checked, _name(node))
            else:
                replies[checked] = None
            continue
        check = _check_if_usable if wanted and device == "auto" else check_here
        task: Any = ray.remote(max_calls=1)(check)  # The worker ends, and lets the chips go.
        replies[checked] = task.options(
            num_cpus=0,  # A node that is fully booked is checked too.
            num_gpus=wanted.pop("GPU", 0),
            resources=wanted,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote(checked)
    return replies


def _await(device: str, reply: Any) -> Findings:
    if reply is None:
        return {device: [Verdict("start", f"the node's {RESOURCES[device]}s are in use")]}
    try:
        findings: Findings = ray.get(reply)
    except RayError as error:
        return {device: [Verdict("start", str(error).strip().splitlines()[-1])]}
    return findings
