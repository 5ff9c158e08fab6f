"""Run the conformance suite on this machine, or on every node of a cluster."""

from collections.abc import Iterator
from typing import Any

from samplepool.sampling.conformance import suite
from samplepool.sampling.conformance.suite import Verdict
from samplepool.sampling.devices import create_sampler
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.split import SplitSampler, even_cuts

Findings = dict[str, list[Verdict]]  # By the sampler's description.

_SLICES = 3


def check_here(device: str) -> Findings:
    device = "cpu" if device == "auto" else device
    samplers: dict[str, Sampler] = {device: create_sampler(device)}
    if device == "cpu":
        from samplepool.sampling.cpu.sampler import CpuSampler

        samplers[f"cpu in {_SLICES} slices"] = SplitSampler(CpuSampler.of_slice, even_cuts(_SLICES))
    return {name: list(suite.check(sampler)) for name, sampler in samplers.items()}


def check_cluster(address: str, device: str) -> Iterator[tuple[str, Findings]]:
    """Each node's name and findings. The nodes work at the same time."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from samplepool.cluster.ray_session import SESSION

    create_sampler("cpu" if device == "auto" else device)  # Refuses a wrong name before any work.
    with SESSION.joined(address):
        task: Any = ray.remote(check_here)
        replies = {
            f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": task.options(
                num_cpus=0,  # A node that is fully booked is checked too.
                max_retries=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            ).remote(device)
            for node in ray.nodes()
            if node["Alive"]
        }
        for name, reply in replies.items():
            try:
                yield name, ray.get(reply)
            except RayError as error:
                yield name, {device: [Verdict("start", str(error).strip().splitlines()[-1])]}
