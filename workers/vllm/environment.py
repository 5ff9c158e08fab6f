"""What has to be settled in this process before vLLM is imported and CUDA starts."""

import os
from importlib import import_module

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import ShardSpec

VLLM_VERSION = "0.32.0"

REQUIRED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Its sampler runs only while it warms up, where FlashInfer's might have to be compiled.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DISTRIBUTED_USE_SPLIT_GROUP": "0",
    "VLLM_DP_SIZE": "1",
}
# vLLM has deprecated its first model runner. The second needs Triton, which lacks a CPU back end.
V2_DEVICES = ("cuda",)


def prepare(spec: ShardSpec, host: str) -> None:
    """Set the variables that vLLM reads. `host` is the address on which it may listen."""
    # Without an address, vLLM finds one by opening a socket towards a public name server.
    os.environ.update(REQUIRED, VLLM_HOST_IP=host)
    if spec.device in V2_DEVICES:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
    else:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    if spec.device == "cpu":  # Steps run on another thread, which this reaches too.
        os.environ["OMP_NUM_THREADS"] = str(spec.threads)


def show_gpus(names: list[str]) -> int:
    """Make these GPUs visible, since vLLM's all-reduce writes into them. Returns our index."""
    own = os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return names.index(own)


def require_version() -> None:
    """vLLM's internals change from release to release, at times without an error to show it."""
    found = import_module("vllm").__version__
    if found.partition("+")[0] != VLLM_VERSION:
        problem = (
            f"works with vllm {VLLM_VERSION} only, and this node has {found}; "
            "from a clone, run pip install '.[vllm]'"
        )
        raise InvalidParameterError("backend", problem)
