"""Llama-3.1-8B's shapes with random weights, which need no files."""

import functools
import math
import zlib

import numpy as np
from ml_dtypes import bfloat16

from samplepool.workers.models.llama import Llama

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
_DISTINCT = 1_000_003  # A prime, so that the rows of a matrix all differ.


@functools.cache
def _values(count):
    drawn = np.random.default_rng(0).standard_normal(_DISTINCT, np.float32) * 0.02
    return np.resize(drawn.astype(bfloat16), count + _DISTINCT)


class RandomCheckpoint:
    """Each matrix is another window on one long array."""

    names = frozenset()

    def read(self, weight):
        if len(weight.shape) == 1:
            return np.ones(len(weight.rows), np.float32)
        start, count = zlib.crc32(weight.name.encode()) % _DISTINCT, math.prod(weight.shape)
        whole = _values(count)[start : start + count].reshape(weight.shape)
        return whole[weight.rows.start : weight.rows.stop]


class BlankCheckpoint(RandomCheckpoint):
    """For torch's meta device. Its pages are never touched, and so take no memory."""

    def read(self, weight):
        return np.empty((len(weight.rows), *weight.shape[1:]), bfloat16)


def random_llama(config, split, checkpoint=RandomCheckpoint):
    return Llama(config, checkpoint.names, split), checkpoint()
