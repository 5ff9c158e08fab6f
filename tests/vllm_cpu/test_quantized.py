"""Checkpoints that the compressed-tensors library writes, against transformers on their values."""

import numpy as np
import pytest
import torch
import transformers
from models import SMOL, oracle_logits, tokenizer

from samplepool import Pool, SamplingParams

PROMPT = "The old mill stood by the river, and every spring the water rose to its door."


@torch.no_grad()
def quantize(preset, folder, rounded_folder):
    """Round each weight to the nearest. The second folder gets the same values, uncompressed."""
    # It comes with vLLM. Imported at the top, it would keep these tests from showing as skipped.
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, rounded = (load(SMOL, dtype=torch.bfloat16) for _ in range(2))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 64  # The usual 128 does not divide this model's width.
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.copy_(scale)
            values = fake_quantize(layer.weight, layer.weight_scale, zero, scheme.weights)
            rounded.get_submodule(name).weight.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    rounded.save_pretrained(rounded_folder)


# W8A8 also rounds the activations, which transformers does not.
@pytest.mark.parametrize(("preset", "largest_gap"), [("W4A16", 0.05), ("W8A8", 0.3)])
def test_vllm_serves_a_quantized_checkpoint(tmp_path, preset, largest_gap):
    if preset == "W4A16" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        pytest.skip("vLLM's AVX2 library has no kernel for 4-bit weights")
    quantize(preset, tmp_path / "model", tmp_path / "rounded")
    params = SamplingParams(seed=1, max_tokens=40, logprobs=0, ignore_eos=True)
    with Pool(tmp_path / "model", tokenizer=SMOL, backend="vllm", kv_cache_tokens=512) as pool:
        [output] = pool.generate(PROMPT, params)[0].outputs
        stored = (tmp_path / "model" / "model.safetensors").stat().st_size
        assert pool.status().shards[0].weight_bytes == pytest.approx(stored, rel=0.05)
    ids, prompt = output.token_ids, tokenizer(SMOL).encode(PROMPT)
    found = np.array([told[x].logprob for x, told in zip(ids, output.logprobs, strict=True)])
    logits = oracle_logits(tmp_path / "rounded", prompt + ids[:-1])[len(prompt) - 1 :]
    expected = logits.log_softmax(1)[range(len(ids)), ids].numpy()
    assert np.abs(found - expected).mean() < largest_gap
