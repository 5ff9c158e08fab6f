"""Whether a group runs a model on our architectures or on vLLM's. It reads only config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.replicas.hardware import count_chips, vllm_obstacle
from samplepool.cluster.runtime.session import SESSION
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models import Outline, architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.vllm import outline as vllm


class Chosen(NamedTuple):
    config: PoolConfig
    outline: Outline


def choose_backend(model: Mapping[str, Any], config: PoolConfig) -> Chosen:
    if config.backend == "vllm":
        return _on_vllm(model, config)
    try:
        return _on_ours(model, config)
    except InvalidParameterError as lack:
        if lack.field != "model" or config.backend != "auto" or config.device == "tpu":
            raise
        return _instead(model, config, lack)


def _on_ours(model: Mapping[str, Any], config: PoolConfig) -> Chosen:
    split = Split(0, config.tensor_parallel_size)
    shape = architecture_for(model)(model, frozenset(), split).shape
    if config.pipeline_parallel_size > shape.layers:
        problem = f"{config.pipeline_parallel_size} is more than the model's {shape.layers} layers"
        raise InvalidParameterError("pipeline_parallel_size", problem)
    return Chosen(config, Outline(shape.vocab_size, shape.max_positions, shape.layers))


def _on_vllm(model: Mapping[str, Any], config: PoolConfig) -> Chosen:
    device = "cpu" if config.device == "auto" else config.device
    vllm.refuse_options(device, config.pipeline_parallel_size, config.devices_per_shard or 1)
    outline = vllm.outline(model, config.tensor_parallel_size)
    return Chosen(config.model_copy(update={"backend": "vllm"}), outline)


def _instead(model: Mapping[str, Any], config: PoolConfig, lack: InvalidParameterError) -> Chosen:
    try:
        chosen = _on_vllm(model, config)
    except InvalidParameterError as refusal:
        raise InvalidParameterError("model", f"{lack.problem}. As for vLLM, {refusal}") from None
    # The head of a cluster has no GPU, and its workers may.
    may_have_gpus = config.device != "cpu" and (not SESSION.is_local or count_chips("cuda") > 0)
    if obstacle := vllm_obstacle("cuda" if may_have_gpus else "cpu"):
        advice = f"backend vllm may serve it, but {obstacle}"
        raise InvalidParameterError("model", f"{lack.problem}; {advice}") from None
    return chosen
