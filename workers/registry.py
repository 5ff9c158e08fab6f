"""Load one model shard and its device's sampler. No Ray is involved."""

from importlib import import_module

from samplepool.sampling.errors import needing_extra
from samplepool.workers.messages import ShardSpec
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import Relay
from samplepool.workers.transport.sockets import Sockets


def load_shard(
    spec: ShardSpec, rank: int = 0, link: str | Sockets | None = None, stage: int = 0
) -> Runner | Relay:
    """Several shards need a `link`: sockets, or for our CPU kernels on one node a shared region."""
    # A node needs only the framework of its own back end.
    package = {"torch": spec.device, "jax": "xla", "vllm": "vllm"}[spec.backend]
    extra = spec.backend if spec.device == "cpu" or spec.backend == "vllm" else spec.device
    with needing_extra("backend", extra, "torch", "triton", "jax", "jaxlib", "vllm"):
        module = import_module(f"samplepool.workers.{package}.shard")
        shard: Runner | Relay = module.load(spec, rank, link, stage)
    return shard
