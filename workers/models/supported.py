"""The architectures that we implement. To add one, list it here."""

from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.gpt2 import Gpt2
from samplepool.workers.models.llama import Llama, Mistral, Qwen2, Qwen3

# By the class name that config.json gives under "architectures".
_ARCHITECTURES: dict[str, type[Architecture]] = {
    "GPT2LMHeadModel": Gpt2,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}


def architecture_for(config: Mapping[str, Any]) -> type[Architecture]:
    """The class for a config.json. Raises InvalidParameterError if there is none."""
    by_type = {architecture.model_type: name for name, architecture in _ARCHITECTURES.items()}
    model_type = str(config.get("model_type"))
    listed = config.get("architectures") or by_type.get(model_type, model_type)
    name = str(listed[0] if isinstance(listed, list) else listed)
    if model_type in by_type and _is_other_name(name, by_type[model_type]):
        name = by_type[model_type]
    if name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InvalidParameterError("model", f"architecture {name} is not one of {known}")
    return _ARCHITECTURES[name]


def _is_other_name(name: str, usual: str) -> bool:
    """Whether a model of the class `usual` may be saved under the class name `name`.

    That covers its base model, FSDP's subclass, GPT-2 with two heads, and the early "LLaMA".
    """
    family = usual.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    names = (usual, f"{family}Model", f"{family}DoubleHeadsModel")
    return name.removeprefix("FSDP").lower() in map(str.lower, names)
