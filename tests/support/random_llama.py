"""Llama-3.1-8B's shapes with random weights, which need no files."""

import functools
import math
import zlib

import numpy as np
from ml_dtypes import bfloat16

from samplepool.workers.models.families.llama import Llama
from samplepool.workers.weights.source import TensorHeader

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
}
TINY_SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_DISTINCT = 1_000_003  # A prime, so that the rows of a matrix all differ.


@functools.cache
def _values(count):
    drawn = np.random.default_rng(0).standard_normal(_DISTINCT, np.float32) * 0.02
    return np.resize(drawn.astype(bfloat16), count + _DISTINCT)


def _tensor_shapes(config):
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    width = config["num_attention_heads"] * head_dim
    kv_width = config["num_key_value_heads"] * head_dim
    matrices = {
        "self_attn.q_proj": (width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, width),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    table = config["vocab_size"], hidden
    shapes = {
        "model.embed_tokens.weight": table,
        "lm_head.weight": table,
        "model.norm.weight": (hidden,),
    }
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = (hidden,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (hidden,)
        for name, shape in matrices.items():
            shapes[f"{layer}.{name}.weight"] = shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                shapes[f"{layer}.{name}.bias"] = shape[:1]
    return shapes


class RandomSource:
    """Each matrix is another window on one long array."""

    def __init__(self, config):
        self._shapes = _tensor_shapes(config)
        self.names = frozenset(self._shapes)
        self.nbytes = 2 * sum(map(math.prod, self._shapes.values()))

    def header(self, name):
        return TensorHeader(self._shapes[name], "BF16")

    def read(self, weight):
        if len(weight.shape) == 1:
            return np.ones(len(weight.rows), bfloat16)
        start = zlib.crc32(weight.name.encode()) % _DISTINCT
        count = math.prod(weight.shape)
        whole = _values(count)[start : start + count].reshape(weight.shape)
        return whole[weight.rows.start : weight.rows.stop]


class BlankSource(RandomSource):
    """For torch's meta device. Its pages are never touched, and so take no memory."""

    def read(self, weight):
        return np.empty((len(weight.rows), *weight.shape[1:]), bfloat16)


def random_llama(config, split, source_class=RandomSource):
    source = source_class(config)
    return Llama(config, source.names, split), source
