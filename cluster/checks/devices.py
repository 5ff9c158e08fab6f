"""Check the samplers and the model kernels of this machine, or of every node of a cluster."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samplepool.cluster.checks.findings import Finding, Findings
from samplepool.cluster.checks.models import FAMILIES
from samplepool.cluster.checks.shard import check_shard, shard_spec
from samplepool.cluster.replicas.hardware import RAY_RESOURCES, probe_here
from samplepool.cluster.replicas.nodes import Node, alive_nodes
from samplepool.cluster.runtime.calls import Reply, last_line
from samplepool.cluster.runtime.ray_internals import count_accelerators, free_resources_by_node
from samplepool.cluster.runtime.session import SESSION
from samplepool.sampling.conformance import suite
from samplepool.sampling.devices import create_sampler
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.sampler import Sampler
from samplepool.workers.registry import BACKENDS, REFERENCE

logger = logging.getLogger("samplepool")

# What `--device` takes, beside `auto` and `reference`, and the back end that each stands for.
_TARGETS = {target: backend for backend in BACKENDS for target in backend.checked_as}
_CPU_MESH_DEVICES = 2  # For a back end that drives several devices, when it runs on a CPU.


def check_here(target: str) -> Findings:
    """`auto` is the CPU, and the accelerators that a pool would use."""
    _refuse_unknown(target)
    if target == "auto":
        findings = check_here("cpu")
        for device in RAY_RESOURCES:
            findings |= _check_if_usable(device)
        return findings
    if target == "reference":
        return _check_samplers({target: create_sampler("reference")})

    backend = _TARGETS[target]
    device = backend.checked_as[target]
    spec = shard_spec(
        device, backend.name, _mesh_size(device) if backend.drives_many_devices else 1
    )
    findings = _check_samplers(backend.samplers_to_check(spec))
    if backend is not REFERENCE:
        for family in FAMILIES:
            name = "model" if family == "llama" else f"{family} model"
            findings[f"{target} {name}"] = check_shard(spec, family)
    return findings


def check_cluster(address: str, target: str) -> Iterator[tuple[str, Findings]]:
    """Each node's name and findings. The nodes work at the same time."""
    _refuse_unknown(target)
    with SESSION.joined(address):
        nodes = list(alive_nodes().values())
        if resource := RAY_RESOURCES.get(target):
            nodes = [node for node in nodes if node["Resources"].get(resource)]
            if not nodes:
                raise InvalidParameterError("device", f"no node of the cluster has a {resource}")
        started = {_name(node): _start_checks(node, target) for node in nodes}
        for name, replies in started.items():
            findings: Findings = {}
            for checked, reply in replies.items():
                findings |= _await_findings(checked, reply)
            yield name, findings


def _refuse_unknown(target: str) -> None:
    known = ("auto", *_TARGETS, "reference")
    if target not in known:
        raise InvalidParameterError("device", f"{target!r} is unknown; choose {' or '.join(known)}")


def _check_samplers(samplers: Mapping[str, Sampler]) -> Findings:
    return {
        name: [Finding(verdict.case, verdict.problem) for verdict in suite.check(sampler)]
        for name, sampler in samplers.items()
    }


def _check_if_usable(device: str) -> Findings:
    probe = probe_here(device)
    if probe.problem:
        logger.warning("Not checking the %ss: %s", RAY_RESOURCES[device], probe.problem)
    return check_here(device) if probe.is_present and not probe.problem else {}


def _mesh_size(device: str) -> int:
    if device == "cpu":
        return _CPU_MESH_DEVICES
    if chips := count_accelerators(device):
        return chips
    problem = f"this machine has no {RAY_RESOURCES[device]}; xla checks JAX on its CPU"
    raise InvalidParameterError("device", problem)


def _name(node: Node) -> str:
    return f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"


def _start_checks(node: Node, asked: str) -> dict[str, Reply | None]:
    """A reply for each target, or None for accelerators that were asked for and are in use."""
    present = [device for device, name in RAY_RESOURCES.items() if node["Resources"].get(name)]
    targets = ["cpu", *present] if asked == "auto" else [asked]
    free = free_resources_by_node().get(node["NodeID"], {})
    replies: dict[str, Reply | None] = {}
    for target in targets:
        resources = _resources_for(target, node)
        if all(free.get(name, 0) >= amount for name, amount in resources.items()):
            check = _check_if_usable if resources and asked == "auto" else check_here
            replies[target] = _start_task(check, target, node, resources)
        elif asked == "auto":
            logger.warning("Not checking %s on %s: it is in use", target, _name(node))
        else:
            replies[target] = None
    return replies


def _resources_for(target: str, node: Node) -> dict[str, float]:
    """One GPU, or all of a host's TPU chips."""
    if target == "cuda":
        return {"GPU": 1}
    if target == "tpu":
        return {"TPU": node["Resources"]["TPU"]}
    return {}


def _start_task(check: Any, target: str, node: Node, resources: dict[str, float]) -> Reply:
    task: Any = ray.remote(max_calls=1)(check)  # The worker ends, and lets the accelerators go.
    return task.options(
        num_cpus=0,  # A node that is fully booked is checked too.
        num_gpus=resources.get("GPU", 0),
        resources={name: amount for name, amount in resources.items() if name != "GPU"},
        max_retries=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
    ).remote(target)


def _await_findings(target: str, reply: Reply | None) -> Findings:
    if reply is None:
        return {target: [Finding("start", f"the node's {RAY_RESOURCES[target]}s are in use")]}
    try:
        return cast(Findings, ray.get(reply))
    except RayError as error:
        return {target: [Finding("start", last_line(error))]}
