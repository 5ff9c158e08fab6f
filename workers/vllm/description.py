"""The `vllm` back end: vLLM's models and kernels, under our driver and sampler."""

from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from typing import Any, ClassVar

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.description import BackendDescription, is_quantized
from samplepool.workers.models import Outline
from samplepool.workers.vllm.outline import outline


class Vllm(BackendDescription):
    name = "vllm"
    extras: ClassVar[Mapping[str, str | None]] = {"cpu": "vllm", "cuda": "vllm"}
    packages = ("vllm", "torch", "triton")
    shard_module = "samplepool.workers.vllm.shard"
    has_adapters = False
    reports_experts = False
    has_own_models = True

    def outline(self, model_config: Mapping[str, Any], shards: int, stages: int) -> Outline:
        if stages > 1:
            problem = "backend vllm has no pipeline stages; use tensor_parallel_size"
            raise InvalidParameterError("pipeline_parallel_size", problem)
        return outline(model_config, shards)

    def install_problem(self, device: str) -> str | None:
        if not find_spec("vllm"):
            return "vLLM is not installed; from a clone, run pip install '.[vllm]'"
        builds = metadata.distributions(name="vllm")
        if device == "cpu" and any(not build.version.endswith("cpu") for build in builds):
            return "the vLLM that is installed needs a GPU, and the pool has none; see docs/vllm.md"
        return None

    def update_problem(self, model_config: Mapping[str, Any]) -> str | None:
        if is_quantized(model_config):
            return "on backend vllm, the weights of a quantized model cannot be updated"
        return None

    def sleep_problem(self, device: str, model_config: Mapping[str, Any]) -> str | None:
        if device != "cpu":
            return "backend vllm cannot sleep on a GPU"
        if is_quantized(model_config):
            return "backend vllm cannot sleep with a quantized model"
        return None
