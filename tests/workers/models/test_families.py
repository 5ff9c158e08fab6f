import copy
import json
import logging
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, VARIANTS
from local_shards import LocalShards
from models import oracle, oracle_logits, randomize
from threaded_pool import ThreadedPool

from samplepool import InvalidParameterError, SamplingParams
from samplepool.workers.models import architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.weights.checkpoint import read_config

TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()  # Past every window.
SCORE = SamplingParams(max_tokens=1, prompt_logprobs=0, seed=0)


def architecture(config, shards=1):
    return architecture_for(config)(config, frozenset(), Split(0, shards))


def prompt_logprobs(result):
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [logprobs[token].logprob for token, logprobs in pairs]


def oracle_logprobs(folder, tokens):
    return oracle_logits(folder, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_logits_match_transformers_with_the_same_bits_at_any_split(name, tiny_model):
    folder = tiny_model(name)
    whole = LocalShards(folder).prefill(TOKENS)
    np.testing.assert_allclose(whole, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)
    for shards, threads, over_tcp in (2, 2, False), (3, 1, True), (5, 1, False):
        split = LocalShards(folder, shards, threads, over_tcp)
        np.testing.assert_array_equal(split.prefill(TOKENS), whole)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3", "gpt_neox"])
def test_a_checkpoint_in_transformers_own_layout_gives_the_same_bits(name, tiny_model, tmp_path):
    folder = tiny_model(name)
    oracle(folder).save_pretrained(tmp_path, save_original_format=False)
    np.testing.assert_array_equal(*(LocalShards(own).prefill(TOKENS) for own in (folder, tmp_path)))


_VISION = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 108}
MULTIMODAL = {
    "gemma3": {"vision_config": {**_SIGLIP, "image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": {**_SIGLIP, "num_key_value_heads": 2, "position_embedding_size": 8},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen3_5": {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
}


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model(name, as_published, tmp_path):
    text = {**FAMILIES[f"{name}_text"][2], "pad_token_id": 0}
    options = copy.deepcopy({"text_config": text, **MULTIMODAL[name]})
    config = transformers.AutoConfig.for_model(name, **options)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    randomize(model)
    model.save_pretrained(tmp_path, save_original_format=as_published)
    with torch.no_grad():
        expected = model.eval()(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(
        LocalShards(tmp_path, 2).prefill(TOKENS), expected, atol=1e-4, rtol=0
    )
    assert not architecture(read_config(tmp_path)).config.warnings


def test_layers_that_share_keys_and_values_stay_in_one_stage(tiny_model):
    config = read_config(tiny_model("gemma4_text"))
    model = architecture(config)
    # The last two layers read the caches of layers 1 and 2.
    assert [model.stage_layers(stage, 2) for stage in range(2)] == [range(1), range(1, 5)]
    assert list(model.log().caches) == [0, 1, 2]
    with pytest.raises(InvalidParameterError, match=r"pipeline_parallel_size.*share their keys"):
        model.stage_layers(0, 3)
    unshared = architecture(config | {"num_kv_shared_layers": 0})
    assert [len(unshared.stage_layers(stage, 3)) for stage in range(3)] == [1, 2, 2]


def test_longrope_has_its_short_factors_unless_the_pool_is_longer(tiny_model, caplog):
    folder = tiny_model("phi3")
    long_text = (TOKENS * 2)[:299]
    with caplog.at_level(logging.WARNING), ThreadedPool(folder) as pool:
        (short,) = pool.generate([{"prompt_token_ids": TOKENS}], SCORE)
        with pytest.raises(InvalidParameterError, match="256"):
            pool.generate([{"prompt_token_ids": long_text}], SCORE)
    assert "limited to 256 tokens" in caplog.text
    with caplog.at_level(logging.WARNING), ThreadedPool(folder, max_model_len=300) as pool:
        (long,) = pool.generate([{"prompt_token_ids": long_text}], SCORE)
    assert "every request gets LongRoPE's long factors" in caplog.text
    for result, tokens in (short, TOKENS), (long, long_text):
        np.testing.assert_allclose(
            prompt_logprobs(result), oracle_logprobs(folder, tokens), atol=1e-4
        )
    assert short.system_fingerprint != long.system_fingerprint


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}),
        ("qwen3_moe", {"num_experts_per_tok": 8}),
        ("qwen3_moe", {"norm_topk_prob": "yes"}),
        ("qwen3_moe", {"mlp_only_layers": 1}),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"layer_types": ["sliding_attention"] * 3}),
        ("mixtral", {"num_experts": 4}),
        ("mixtral", {"attention_bias": True}),
        ("granitemoe", {"shared_intermediate_size": 64}),
        ("granitemoe", {"logits_scaling": 0}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"layer_types": ["full_attention"]}),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 5}),
        ("gemma4_text", {"per_layer_config": {"2": {"intermediate_size": 5}}}),
        ("gemma4_text", {"per_layer_config": [1]}),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}),
        ("olmo2", {"clip_qkv": 8.0}),
        ("olmo2", {"sliding_window": 8}),
        ("smollm3", {"no_rope_layers": [1, 2]}),
        ("gpt_neox", {"hidden_act": "relu"}),
        ("gpt_oss", {"experts_per_token": 1}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"layer_types": ["mamba"] * 3}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"index_topk": 2048}),
    ],
    ids=lambda value: value if isinstance(value, str) else json.dumps(value),
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(name, changes, tiny_model):
    with pytest.raises(InvalidParameterError, match=next(iter(changes))):
        architecture(read_config(tiny_model(name)) | changes)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_only_a_key_that_transformers_does_not_know_gets_a_warning(name, tiny_model):
    (warning,) = architecture(read_config(tiny_model(name)) | {"my_scale": 2}).config.warnings
    assert "my_scale=2 is not applied" in warning


@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_of_any_key_gives_another_kind_of_error(name, tiny_model):
    config = read_config(tiny_model(name))
    for key in config:
        for value in None, 0, -1, 2.5, "x", True, [], [[1]], {}, {"a": 1}:
            with suppress(InvalidParameterError):
                assert architecture(config | {key: value}).log().weights
