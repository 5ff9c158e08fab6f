"""The random models on which a device is checked. Together they use all its kernels."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from samplepool.cluster.testing.tiny_model import write_llama
from samplepool.workers.models import architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.models.weight import Weight
from samplepool.workers.weights.checkpoint import CONFIG, SINGLE

_HIDDEN = 512  # Heads of 128, for which real models take the devices' fastest kernels.
_SHARED = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "sliding_window": 100,
    "tie_word_embeddings": False,
}
_WINDOWS = ["sliding_attention", "full_attention"]
_CONFIGS: dict[str, dict[str, Any]] = {
    # Experts with biases and a clamp, and sinks.
    "gpt_oss": {
        "num_hidden_layers": 2,
        "layer_types": _WINDOWS,
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
    },
    # Plain experts, heads of two sizes, a shared KV cache, and capped logits.
    "gemma4_text": {
        "num_hidden_layers": 3,
        "layer_types": [*_WINDOWS, "full_attention"],
        "num_kv_shared_layers": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 256,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 4,
        "moe_intermediate_size": 64,
        "final_logit_softcapping": 30.0,
    },
}
FAMILIES = ("llama", *_CONFIGS)


def write_model(family: str, folder: Path) -> None:
    if family == "llama":
        write_llama(folder, seed=0, hidden=_HIDDEN, layers=2)
        return
    config = {"model_type": family, **_SHARED, **_CONFIGS[family]}
    (folder / CONFIG).write_text(json.dumps(config))
    model = architecture_for(config)(config, frozenset(), Split())
    weights = {weight.name: weight for weight in model.log().weights}
    rng = np.random.default_rng(0)
    tensors = {name: _values(weight, rng).astype(np.float32) for name, weight in weights.items()}
    save_file(tensors, folder / SINGLE)


def _values(weight: Weight, rng: np.random.Generator) -> NDArray[np.float64]:
    if len(weight.shape) > 1:
        return rng.normal(0, weight.shape[1] ** -0.5, weight.stored_shape)
    if weight.name.endswith(("bias", "sinks")):
        return rng.normal(0, 0.3, weight.stored_shape)
    # Gemma 4 scales its attention only by these. At 1, rounding alone would fail the check.
    gain = 0.25 if weight.name.endswith(("q_norm.weight", "k_norm.weight")) else 1
    return np.full(weight.stored_shape, gain - weight.shift)
