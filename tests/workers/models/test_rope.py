"""Every key of RoPE's options means what it means in transformers."""

import copy
import tracemalloc

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from samplepool import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.rope import read_rope

FACTOR = st.sampled_from([1.0, 2.5, 32.0])
ORIGINAL = {"original_max_position_embeddings": st.sampled_from([64, 1024])}
KINDS = {
    "default": ({}, {}),
    "linear": ({"factor": FACTOR}, {}),
    "dynamic": ({"factor": FACTOR}, {}),
    "llama3": (
        {"factor": FACTOR, "low_freq_factor": st.just(1.0), "high_freq_factor": st.floats(2, 8)},
        ORIGINAL,
    ),
    "yarn": (
        {"factor": st.none() | FACTOR},
        {
            **ORIGINAL,
            "attention_factor": st.none() | st.floats(0.5, 2),
            "attn_factor": st.floats(0.5, 2),
            "beta_fast": st.sampled_from([None, 0, 16.0]),
            "beta_slow": st.sampled_from([None, 0, 2.0]),
            "mscale": st.sampled_from([None, 0, 0.7, 1.0]),
            "mscale_all_dim": st.sampled_from([None, 0, 0.4, 1.0]),
            "truncate": st.booleans(),
        },
    ),
}


@st.composite
def configs(draw):
    kind = draw(st.sampled_from([*KINDS, "yarn", "yarn"]))
    required, optional = KINDS[kind]
    theta = {"rope_theta": st.sampled_from([500.0, 1e6])}
    options = draw(st.fixed_dictionaries(required, optional=optional | theta))
    options[draw(st.sampled_from(["type", "rope_type"]))] = kind
    config = draw(st.fixed_dictionaries({}, optional=theta))
    return config | {draw(st.sampled_from(["rope_scaling", "rope_parameters"])): options}


@settings(max_examples=150)
@given(configs())
def test_frequencies_and_amplitude_are_those_of_transformers(config):
    sizes = {"head_dim": 64, "max_position_embeddings": 4096}
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig(**sizes, **copy.deepcopy(config)))
    ours = read_rope(ModelConfig(config), 64, 4096)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-5)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_options_for_each_kind_of_layer_are_refused():
    nested = {"full_attention": {"rope_type": "linear", "factor": 2.0}}
    with pytest.raises(InvalidParameterError, match="rope_parameters"):
        read_rope(ModelConfig({"rope_parameters": nested}), 64, 4096)


def test_a_long_table_is_made_in_little_more_memory_than_it_takes():
    yarn = {"rope_type": "yarn", "factor": 4.0}
    rope = read_rope(ModelConfig({"rope_parameters": yarn}), 32, 10_000)
    tracemalloc.start()
    try:
        table = rope.table(40_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * table.nbytes
    angles = np.outer(np.arange(40_000, dtype=np.float32), np.float32(rope.frequencies))
    waves = [wave(np.float64(angles)) * rope.amplitude for wave in (np.cos, np.sin)]
    np.testing.assert_array_equal(table, np.stack(waves, 1).astype(np.float32), strict=True)
