"""The sizes of a model that vLLM is to run, and any reason to refuse it, from config.json.

The pool's process uses this, so it does not import vLLM.
"""

import re
from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models import Outline
from samplepool.workers.models.config import ModelConfig

RECURRENT = "has recurrent layers, whose state the KV cache's blocks cannot hold"
ENCODER_DECODER = "is an encoder-decoder model"
POOLING = "is an embedding, classification or reward model, and generates no text"

# The names that a size goes by.
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_VOCABULARY = ("padded_vocab_size", "vocab_size")
_POSITIONS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_UNSTATED_POSITIONS = 2048  # As vLLM assumes.
_TEXT_PARTS = ("text_config", "llm_config", "language_config")

_RECURRENT_LAYER = re.compile("mamba|linear_att|conv|recurrent|hybrid")
_RECURRENT_OPTION = re.compile("mamba_|ssm_|linear_attn_|linear_conv_|lru_width|state_size|conv_L")
_POOLING_CLASS = re.compile(r".*(Classification|Answering|MaskedLM|RewardModel|Retrieval|Ranking)")


def outline(config: Mapping[str, Any], shards: int) -> Outline:
    """Raises InvalidParameterError if vLLM cannot serve the model on this many shards."""
    text = _text_part(config)
    if config.get("is_encoder_decoder") or text.get("is_encoder_decoder"):
        raise refusal(config, ENCODER_DECODER)
    if _is_pooling(_name(config)):
        raise refusal(config, POOLING)
    if _is_recurrent(text):
        raise refusal(config, RECURRENT)
    if not _find(text, _VOCABULARY):
        raise refusal(config, "has no vocab_size, and so is not a language model")
    _refuse_uneven(text, shards)
    layers = text.size(_find(text, _LAYERS) or _LAYERS[0])
    return Outline(
        vocab_size=text.size(_find(text, _VOCABULARY)),
        max_positions=_positions(text),
        layers=layers,
    )


def refusal(config: Mapping[str, Any], reason: str) -> InvalidParameterError:
    return InvalidParameterError("model", f"backend vllm cannot serve {_name(config)}: it {reason}")


def _name(config: Mapping[str, Any]) -> str:
    listed = config.get("architectures") or config.get("model_type")
    return str(listed[0] if isinstance(listed, list) else listed)


def _find(config: ModelConfig, names: tuple[str, ...]) -> str:
    """The first of these names that the config has a value for, or an empty string."""
    return next((name for name in names if config.get(name) is not None), "")


def _text_part(config: Mapping[str, Any]) -> ModelConfig:
    """The language model's own options, which a model that also reads images keeps apart."""
    parts = (config[name] for name in _TEXT_PARTS if isinstance(config.get(name), Mapping))
    text = ModelConfig(next(parts, config))
    if all(_find(text, names) for names in (_VOCABULARY, _LAYERS, _HEADS, _POSITIONS)):
        return text
    # Some checkpoints leave out what equals their class's default. This import takes seconds.
    from transformers import CONFIG_MAPPING

    model_type = str(text.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        return text
    names = (*_VOCABULARY, *_LAYERS, *_HEADS, *_POSITIONS)
    defaults = {
        name: getattr(CONFIG_MAPPING[model_type], name, None)
        for name in names
        if text.get(name) is None
    }
    sizes = {name: value for name, value in defaults.items() if type(value) is int}
    return ModelConfig({**text.values, **sizes})


def _is_pooling(name: str) -> bool:
    """A class with no head is named after its family, as in BertModel."""
    generating = ("LMHeadModel", "ChatModel", "LMModel")
    has_no_head = name.endswith("Model") and not name.endswith(generating)
    return has_no_head or bool(_POOLING_CLASS.fullmatch(name))


def _is_recurrent(text: ModelConfig) -> bool:
    kinds = text.get("layer_types") or text.get("layers_block_type")
    if isinstance(kinds, list):  # Some hybrid families have members with attention only.
        return any(_RECURRENT_LAYER.search(str(kind)) for kind in kinds)
    return any(value and _RECURRENT_OPTION.match(name) for name, value in text.values.items())


def _refuse_uneven(text: ModelConfig, shards: int) -> None:
    if shards == 1 or not _find(text, _HEADS):
        return
    heads = text.size(_find(text, _HEADS))
    kv_heads = text.size(_find(text, _KV_HEADS), heads)
    # Fewer KV heads than shards are repeated, each equally often.
    if heads % shards or max(kv_heads, shards) % min(kv_heads, shards):
        problem = (
            f"backend vllm cannot split {heads} attention heads and {kv_heads} KV heads "
            f"evenly over {shards} shards"
        )
        raise InvalidParameterError("tensor_parallel_size", problem)


def _positions(text: ModelConfig) -> int:
    stated = [text.size(name) for name in _POSITIONS if text.get(name) is not None]
    if not stated:
        return _UNSTATED_POSITIONS
    given = text.get("rope_parameters") or text.get("rope_scaling")
    rope = ModelConfig(given if isinstance(given, Mapping) else {})
    # The other kinds of scaling are counted in the stated length already, and so is Gemma 3's.
    stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    if stretches and "gemma3" not in str(text.get("model_type")):
        return int(min(stated) * rope.number("factor", 1))
    return min(stated)
