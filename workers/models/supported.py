"""The architectures that we implement. To add one, list it here."""

from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.families.deepseek_v3 import DeepseekV3
from samplepool.workers.models.families.gemma3 import Gemma3
from samplepool.workers.models.families.gemma4 import Gemma4, Gemma4Unified
from samplepool.workers.models.families.gpt2 import Gpt2
from samplepool.workers.models.families.gpt_neox import GptNeoX
from samplepool.workers.models.families.gpt_oss import GptOss
from samplepool.workers.models.families.granite_moe import GraniteMoe
from samplepool.workers.models.families.llama import Llama, Mistral, Qwen2, Qwen3
from samplepool.workers.models.families.mixtral import Mixtral
from samplepool.workers.models.families.olmo2 import Olmo2
from samplepool.workers.models.families.phi3 import Phi3
from samplepool.workers.models.families.qwen3_5 import Qwen35, Qwen35Moe
from samplepool.workers.models.families.qwen3_moe import Qwen3Moe
from samplepool.workers.models.families.smollm3 import SmolLm3

# By the class name that config.json gives under "architectures".
ARCHITECTURES: dict[str, type[Architecture]] = {
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "GPT2LMHeadModel": Gpt2,
    "GPTNeoXForCausalLM": GptNeoX,
    "GptOssForCausalLM": GptOss,
    "GraniteMoeForCausalLM": GraniteMoe,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Olmo2ForCausalLM": Olmo2,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "SmolLM3ForCausalLM": SmolLm3,
}
_BY_CLASS = ARCHITECTURES | {
    family.multimodal_class: family for family in ARCHITECTURES.values() if family.multimodal_class
}
_CLASS_OF_TYPE = {
    family.model_type if name in ARCHITECTURES else family.multimodal_type: name
    for name, family in _BY_CLASS.items()
}


def architecture_for(config: Mapping[str, Any]) -> type[Architecture]:
    """The class for a config.json. Raises InvalidParameterError if there is none."""
    model_type = str(config.get("model_type"))
    usual = _CLASS_OF_TYPE.get(model_type)
    listed = config.get("architectures") or usual or model_type
    name = str(listed[0] if isinstance(listed, list) else listed)
    if usual and _is_other_name(name, usual):
        name = usual
    if name not in _BY_CLASS:
        known = ", ".join(ARCHITECTURES)
        raise InvalidParameterError("model", f"architecture {name} is not one of {known}")
    return _BY_CLASS[name]


def _is_other_name(name: str, usual: str) -> bool:
    """Whether a model of the class `usual` may be saved under the class name `name`.

    That covers its base model, FSDP's subclass, GPT-2 with two heads, and the early "LLaMA".
    """
    family = usual.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    family = family.removesuffix("ForConditionalGeneration")
    names = (usual, f"{family}Model", f"{family}TextModel", f"{family}DoubleHeadsModel")
    return name.removeprefix("FSDP").lower() in map(str.lower, names)
