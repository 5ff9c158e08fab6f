"""The tiny models of families.py in other forms: with a tokenizer, or with a vision tower."""

import copy
import shutil

import transformers
from families import FAMILIES
from models import randomize, save_tiny

from samplepool.testing import make_tiny_model

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_LAYERED = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 108, "patch_size": 2}
# By the text model's name: the whole model's type, and its vision_config.
MULTIMODAL = {
    "gemma3_text": ("gemma3", {**_LAYERED, "image_size": 32, "patch_size": 2}),
    "gemma4_text": ("gemma4", {**_LAYERED, "num_key_value_heads": 2, "position_embedding_size": 8}),
    "qwen3_5_text": ("qwen3_5", _QWEN),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN),
}


def save_with_tokenizer(name, folder):
    """It has the byte tokenizer and the chat template of `make_tiny_model`."""
    make_tiny_model(folder)
    (folder / "model.safetensors").unlink()
    model_type, dtype, options = FAMILIES[name]
    save_tiny(name, folder, {name: (model_type, dtype, options | {"vocab_size": 257})})
    return folder


def multimodal_model(name):
    options = FAMILIES[name][2]
    model_type, vision = MULTIMODAL[name]
    text = copy.deepcopy(options) | {"eos_token_id": 2, "pad_token_id": 0}
    ties = {key: text[key] for key in text.keys() & {"tie_word_embeddings"}}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(vision), **ties
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    randomize(model)
    return model.eval()


def save_as_in_memory(folder, target):
    """A copy whose tensors are as transformers holds them, with a layer's experts fused."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    model.save_pretrained(target, save_original_format=False)
    return target
