"""Architectures, each written once over the operations in ops.py."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.gpt2 import Gpt2
from samplepool.workers.models.llama import Llama, Mistral, Qwen2, Qwen3

_ARCHITECTURES: dict[str, type[Architecture]] = {
    "GPT2LMHeadModel": Gpt2,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}


class Outline(NamedTuple):
    """What a pool has to know of a model, whichever back end runs it."""

    vocab_size: int
    max_positions: int
    layers: int


def architecture_for(config: Mapping[str, Any]) -> type[Architecture]:
    by_type = {kind.model_type: name for name, kind in _ARCHITECTURES.items()}
    model_type = str(config.get("model_type"))
    listed = config.get("architectures") or by_type.get(model_type, model_type)
    name = str(listed[0] if isinstance(listed, list) else listed)
    if name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InvalidParameterError("model", f"architecture {name} is not one of {known}")
    return _ARCHITECTURES[name]
