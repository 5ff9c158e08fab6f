"""Check an adapter's tensors against those that its config asks for.

A stream may have stopped early, and nothing else would show it.
"""

from collections.abc import Sequence, Set

from samplepool.cluster.weights.experts import fused_key_of
from samplepool.cluster.weights.peft_config import AdapterConfig
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.adapter import UP
from samplepool.workers.weights.checkpoint import list_briefly
from samplepool.workers.weights.model_tensors import ModelTensors


def require_whole(
    given: Set[str], modules: Sequence[str], config: AdapterConfig, model: ModelTensors
) -> None:
    """`given` has the names of workers/weights/adapter.py, and `modules` PEFT's own."""
    # The config's patterns are for the trainer's class, which may or may not be multimodal.
    paths = (model.split_name(module)[0] for module in modules)
    path = next(filter(None, paths), model.full_name(""))
    # Experts and routers are linear layers in transformers 4, and are not in transformers 5.
    keys = [model.key(f"{module}.weight") for module in modules]
    has_linear_experts = any(map(fused_key_of, keys))
    has_routers = not model.routers.isdisjoint(keys)

    missing = []
    for key, weight in model.roles.items():
        is_head = model.full_name(key) == key
        name = key if is_head else path + model.split_name(weight.role)[1]
        module = name.rpartition(".")[0]
        if weight.stacked or fused_key_of(key):
            is_module = has_linear_experts and not weight.stacked
        else:
            is_module = has_routers or key not in model.routers
        is_saved = config.replaces(module if is_module else module.partition(".experts.")[0])
        if is_saved and weight.role not in given:
            missing.append(weight.role)
        is_adapted = is_module and config.adapts(module, weight.role in model.tables)
        is_adapted |= not is_saved and config.adapts_parameter(path + (fused_key_of(key) or key))
        if is_adapted and len(weight.shape) == 2 and weight.role + UP not in given:
            missing.append(f"{module}.lora_A")
    if missing:
        problem = f"lacks {list_briefly(missing)}, which the adapter's config asks for"
        raise InvalidParameterError("source", problem)
