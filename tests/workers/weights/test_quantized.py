"""A quantized checkpoint computes what its float32 copy does, and takes the memory of its files."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams
from families import FAMILIES
from local_shards import LocalShards
from model_folders import edit_json
from models import oracle_logits, save_tiny
from quantized_models import (
    EXPERTS,
    RECIPES,
    USUAL,
    BlockFp8,
    CompressedTensors,
    Mxfp4,
    int4,
    quantize,
)
from safetensors.torch import load_file, save_file

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.quantized import Quantized
from samplepool.workers.weights.source import FolderSource

TOKENS = list(range(3, 43))
QUICK = ("granitemoe", "gemma4_text", "deepseek_v3")
LONG = pytest.mark.long
DOWN = "model.layers.0.mlp.down_proj.weight"


def int8(**weights):
    return CompressedTensors("int-quantized", **weights)


def fp8(**weights):
    return CompressedTensors("float-quantized", type="float", **weights)


SCHEMES = {
    "block FP8": {USUAL: BlockFp8(128, 128)},
    "small blocks, exponents": {USUAL: BlockFp8(10, 12, scale_fmt="ue8m0")},
    "blocks within a quad": {USUAL: BlockFp8(7, 6)},
    "FP8 by tensor": {USUAL: fp8(strategy="tensor")},
    "FP8 by channel": {USUAL: fp8(strategy="channel")},
    "INT8, tables too": {"": int8(strategy="channel")},
    "INT8 with zero points": {USUAL: int8(group_size=64, symmetric=False)},
    "INT8 in words": {USUAL: CompressedTensors("pack-quantized", group_size=32, symmetric=False)},
    "INT4 in bytes": {USUAL: int8(num_bits=4, group_size=32)},
    "INT4": {USUAL: int4(group_size=64, scale_dtype=torch.float16)},
    "INT4 with zero points": {
        USUAL: int4(group_size=32, symmetric=False, scale_dtype=torch.float32)
    },
    "INT4 by tensor": {USUAL: int4(strategy="tensor", symmetric=False)},
    "mixed": {
        ".*(q|gate)_proj": int4(group_size=32),
        ".*(k|down)_proj": fp8(strategy="block", block_structure=[48, 128]),
        ".*o_proj": int4(group_size=64),
    },
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def folder(name):
        if not (root / name).exists():
            save_tiny(name, root / name, RECIPES)
        return root / name

    return folder


def assert_same_bits(quantized, floats, shard_counts=(1, 3)):
    expected = LocalShards(floats).prefill(TOKENS)
    assert np.isfinite(expected).all()
    for count in shard_counts:
        shards = LocalShards(quantized, count)
        for length in (1, 2, 3, 8, len(TOKENS)):  # Each height of tile.
            assert shards.prefill(TOKENS[:length]).tobytes() == expected[:length].tobytes()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_the_bits_of_its_float32_copy(scheme, original, tmp_path):
    assert_same_bits(*quantize(original("llama"), tmp_path, SCHEMES[scheme]))


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2"])
def test_a_family_gives_the_bits_of_its_float32_copy(name, tiny_model, tmp_path):
    """No size, shard or stripe of these lines up with a block."""
    pattern = USUAL + r"|.*embed_tokens_per_layer"
    assert_same_bits(*quantize(tiny_model(name), tmp_path, {pattern: BlockFp8(16, 8)}), [3])


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=LONG) for name in FAMILIES]
)
def test_a_family_in_int4_gives_the_bits_of_its_float32_copy(name, tiny_model, tmp_path):
    quantizers = {r"(?!.*(conv1d|bias))": int4(strategy="channel", symmetric=False)}
    assert_same_bits(*quantize(tiny_model(name), tmp_path, quantizers), [2])


def test_mxfp4_experts_give_the_bits_of_their_float32_copy_and_match_transformers(
    original, tmp_path
):
    folder, floats = quantize(original("gpt_oss"), tmp_path, {EXPERTS: Mxfp4()})
    assert_same_bits(folder, floats)
    assert_as_in_transformers(folder, transformers.Mxfp4Config)


@torch.no_grad()
def assert_as_in_transformers(folder, config_class):
    """transformers dequantizes the folder itself."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config_class(dequantize=True)
    )
    expected = model(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(LocalShards(folder, 2).prefill(TOKENS), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC"])
@torch.no_grad()
def test_what_compressed_tensors_saves_matches_transformers(preset, original, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(original("llama"), dtype=torch.float32)
    scheme = copy.deepcopy(quantization.preset_name_to_scheme(preset, ["Linear"]))
    if scheme.weights.group_size:
        scheme.weights.group_size = 64
    ignored = ["lm_head", "re:.*k_proj"]
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=ignored)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.copy_(scale)
            layer.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    compressor.decompress_model(model)
    model.apply(quantization.disable_quantization)  # That of the activations.
    expected = model(torch.tensor([TOKENS])).logits[0]
    ours = LocalShards(tmp_path, 2).prefill(TOKENS)
    np.testing.assert_allclose(ours, expected, atol=2e-4, rtol=0)
    assert np.abs(ours - oracle_logits(original("llama"), TOKENS).numpy()).max() > 0.01


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_block_fp8_matches_transformers(name, original, tmp_path):
    folder, _ = quantize(original(name), tmp_path, {r".*_proj\.": BlockFp8(64, 64)})
    assert_as_in_transformers(folder, transformers.FineGrainedFP8Config)


@pytest.mark.parametrize(
    ("name", "quantizer"),
    [
        ("llama", BlockFp8(128, 128)),
        ("llama", int8(strategy="channel")),
        ("llama", int4(group_size=32)),
        ("llama", int4(group_size=64, symmetric=False, scale_dtype=torch.float16)),
        ("qwen3_moe", int4(group_size=32)),
        ("gpt_oss", Mxfp4()),
    ],
)
def test_shards_read_and_hold_their_share_of_the_files(
    name, quantizer, original, tmp_path, monkeypatch
):
    pattern = EXPERTS if isinstance(quantizer, Mxfp4) else ""
    folder, _ = quantize(original(name), tmp_path, {pattern: quantizer})
    read = FolderSource.read
    sizes = []

    def counted(self, weight):
        values = read(self, weight)
        sizes.append(values.nbytes)
        return values

    monkeypatch.setattr(FolderSource, "read", counted)
    monkeypatch.delattr(Quantized, "dequantize")  # Not even while they load.
    shards = LocalShards(folder, 2)
    stored = (folder / "model.safetensors").stat().st_size
    # gpt-oss's gates and ups take turns by the row, so each reads the other's rows too.
    assert 0.95 < sum(sizes) / stored < (1.5 if name == "gpt_oss" else 1.03)
    assert 0.9 < sum(runner.info.weight_bytes for runner in shards.runners) / stored < 1.1


def changed(end, change):
    return lambda tensors: tensors.update({DOWN + end: change(tensors[DOWN + end]).contiguous()})


def removed(end):
    return lambda tensors: tensors.pop(DOWN + end)


def with_one(value, dtype=None):
    def change(tensor):
        tensor.view(dtype or tensor.dtype)[-1, -1] = value
        return tensor

    return change


def added(end):
    return lambda tensors: tensors.update({DOWN + end: torch.zeros(320, dtype=torch.int32)})


@pytest.mark.parametrize(
    ("scheme", "damage", "message"),
    [
        ("block FP8", removed("_scale_inv"), " is stored as F8_E4M3, and the checkpoint lacks its"),
        ("block FP8", removed(""), "$"),
        ("block FP8", changed("", lambda x: x.float()), " is stored as F32, but .* F8_E4M3"),
        ("block FP8", changed("", lambda x: x.to(torch.float8_e5m2)), " is stored as F8_E5M2"),
        ("block FP8", changed("", lambda x: x[1:]), r" has shape \(191, 320\), but the config"),
        ("block FP8", changed("", with_one(0x7F, torch.uint8)), " has a NaN"),
        ("block FP8", changed("", with_one(0xFF, torch.uint8)), " has a NaN"),
        ("block FP8", changed("_scale_inv", lambda x: x.T), r"_scale_inv has shape .* \(2, 3\)"),
        ("block FP8", changed("_scale_inv", with_one(torch.nan)), "_scale_inv has a NaN"),
        ("block FP8", changed("_scale_inv", with_one(-torch.inf)), "_scale_inv has a NaN, or"),
        ("INT4", removed("_scale"), "_packed$"),
        ("INT4", removed("_shape"), "_shape$"),
        ("INT4", changed("_shape", lambda x: x + 8), r"_packed has shape .* \(200, 41\)"),
        ("INT4", changed("_shape", lambda x: -x), " has shape .* no matrix"),
        ("INT4", changed("_scale", lambda x: x[:, :4]), r"_scale has shape \(192, 4\)"),
        ("INT4", added("_zero_point"), "_zero_point$"),
        ("INT4", added("_g_idx"), "_g_idx$"),
        ("INT4 with zero points", removed("_zero_point"), "_zero_point$"),
        ("INT4 with zero points", changed("_zero_point", lambda x: x.T), "_zero_point has shape"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(scheme, damage, message, original, tmp_path):
    folder, _ = quantize(original("llama"), tmp_path, SCHEMES[scheme])
    tensors = load_file(folder / "model.safetensors")
    damage(tensors)
    save_file(tensors, folder / "damaged")
    (folder / "damaged").replace(folder / "model.safetensors")
    with pytest.raises(InvalidParameterError, match=re.escape(DOWN) + message):
        LocalShards(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "stored as F8_E4M3; without a quantization_config"),
        (BlockFp8(64, 64).config, "weight_scale_inv has shape .* quantization_config implies"),
        (int4(group_size=32).config, "lacks .*weight_shape"),
        (Mxfp4().config, "lacks .*weight_blocks"),
    ],
)
def test_a_config_of_another_scheme_is_refused(config, message, original, tmp_path):
    folder, _ = quantize(original("llama"), tmp_path, SCHEMES["block FP8"])
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(InvalidParameterError, match=message):
        LocalShards(folder)


def test_schemes_that_the_tensors_cannot_tell_apart_are_refused(original, tmp_path):
    blocks = [fp8(strategy="block", block_structure=[size, 192]) for size in (100, 128)]
    folder, _ = quantize(original("llama"), tmp_path, {".*q_proj": blocks[0], "none": blocks[1]})
    with pytest.raises(InvalidParameterError, match=r"q_proj\.weight fit several"):
        LocalShards(folder)


def test_autofp8s_form_runs_without_its_scales_for_activations(original, tmp_path):
    folder, floats = quantize(original("llama"), tmp_path, SCHEMES["FP8 by tensor"])
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name] = tensors[name].reshape(())
        tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.1)
    save_file(tensors, folder / "static")
    (folder / "static").replace(folder / "model.safetensors")
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    edit_json(folder / "config.json", quantization_config=config)
    assert_same_bits(folder, floats)
