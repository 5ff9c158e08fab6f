"""A quantization_config is understood or refused before any weight is read."""

import re

import pytest

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig
from samplepool.workers.models.quantization import Scheme, read_quantization

# These four are as published, but for shorter lists of layers.
DEEPSEEK_V3 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
QWEN3_5_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_per_tensor": False,
    "act_per_tensor": False,
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head"],
}
GPT_OSS = {"modules_to_not_convert": ["model.layers.*.self_attn"], "quant_method": "mxfp4"}


def w4a16(group=(), weights=(), **options):
    """RedHatAI/Qwen3.5-9B-quantized.w4a16's, with changes."""
    own_weights = {
        "actorder": "static",
        "block_structure": None,
        "dynamic": False,
        "group_size": 128,
        "num_bits": 4,
        "observer": "memoryless_minmax",
        "observer_kwargs": {},
        "scale_dtype": None,
        "strategy": "group",
        "symmetric": True,
        "type": "int",
        "zp_dtype": None,
    }
    own_group = {
        "format": "pack-quantized",
        "input_activations": None,
        "output_activations": None,
        "targets": ["Linear"],
        "weights": own_weights | dict(weights),
    }
    return {
        "config_groups": {"group_0": own_group | dict(group)},
        "format": "pack-quantized",
        "global_compression_ratio": None,
        "ignore": ["model.visual.blocks.0.attn.qkv"],
        "quant_method": "compressed-tensors",
        **options,
    }


INT4 = Scheme("int4", (1, 128), in_words=True)


@pytest.mark.parametrize(
    ("values", "scheme", "warned_of"),
    [
        (DEEPSEEK_V3, Scheme("fp8", (128, 128)), "activation_scheme"),
        (QWEN3_5_FP8, Scheme("fp8", (128, 128)), "activation_scheme"),
        (GPT_OSS, Scheme("fp4", (1, 32)), None),
        (w4a16(), INT4, None),
        (w4a16(sparsity_config={}, transform_config={}, kv_cache_scheme=None), INT4, None),
        (w4a16({"format": None}, quantization_status="frozen"), INT4, None),
        (w4a16(sparsity_config={"format": "dense", "global_sparsity": 0.5}), INT4, None),
        (w4a16({"input_activations": {"num_bits": 8}}), INT4, "group_0.input_activations"),
        (w4a16(kv_cache_scheme={"num_bits": 8}), INT4, "kv_cache_scheme"),
    ],
)
def test_a_config_gives_its_scheme_and_warns_of_activations(values, scheme, warned_of):
    config = ModelConfig({"quantization_config": values})
    assert read_quantization(config) == (scheme,)
    assert [f"{warned_of} is not applied" in x for x in config.warnings] == [True] * bool(warned_of)
    nested = ModelConfig({"text_config": {"quantization_config": values}})
    assert read_quantization(nested) == (scheme,)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("fp8", "quantization_config='fp8'"),
        ({}, "quant_method=None"),
        ({"quant_method": "awq", "bits": 4}, "quant_method='awq'"),
        ({"quant_method": ["gptq"]}, "quant_method=['gptq']"),
        (DEEPSEEK_V3 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (DEEPSEEK_V3 | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (DEEPSEEK_V3 | {"weight_block_size": [128, 0]}, "weight_block_size=[128, 0]"),
        (DEEPSEEK_V3 | {"weight_block_size": 128}, "weight_block_size=128"),
        (GPT_OSS | {"rotation": "hadamard"}, "quantization_config.rotation="),
        (w4a16(weights={"actorder": "group"}), "group_0.weights.actorder='group'"),
        (w4a16(weights={"actorder": True}), "actorder=True"),
        (w4a16(weights={"num_bits": 3}), "num_bits=3"),
        (w4a16(weights={"type": "float"}), "type='float'"),
        (w4a16(weights={"strategy": "tensor_group"}), "strategy='tensor_group'"),
        (w4a16(weights={"group_size": None}), "group_size=None"),
        (w4a16(weights={"dynamic": True}), "dynamic=True"),
        (w4a16(weights={"sub_block_structure": [1, 8]}), "sub_block_structure"),
        (w4a16({"format": "nvfp4-pack-quantized"}), "group_0.format='nvfp4-pack-quantized'"),
        (w4a16({"format": None}, format="marlin-24"), "config.format='marlin-24'"),
        (w4a16({"weights": None}), "config_groups="),
        (w4a16(config_groups={"W4A16": ["Linear"]}), "config_groups.W4A16="),
        (w4a16(quantization_status="calibration"), "quantization_status"),
        (w4a16(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (w4a16(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(values, named):
    with pytest.raises(InvalidParameterError, match=re.escape(named)):
        read_quantization(ModelConfig({"quantization_config": values}))
