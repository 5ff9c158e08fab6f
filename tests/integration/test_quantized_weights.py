"""Trained weights that compressed-tensors has quantized, in a pool on Ray."""

import pytest
from models import SMOL, oracle_greedy, tokenizer
from quantized_models import USUAL, int4, quantize

from samplepool import Pool, SamplingParams
from samplepool.workers.weights.checkpoint import locate_weights

PROMPT = "The capital of France is"


@pytest.mark.long
def test_int4_gives_the_greedy_text_of_its_floats_in_transformers(tmp_path):
    quantizers = {USUAL: int4(group_size=32, symmetric=False)}
    folder, floats = quantize(locate_weights(SMOL, None), tmp_path, quantizers)
    with Pool(folder, tensor_parallel_size=2, kv_cache_tokens=512) as pool:
        [result] = pool.generate(PROMPT, SamplingParams(temperature=0, max_tokens=24))
        held = sum(shard.weight_bytes for shard in pool.status().shards)
    [output] = result.outputs
    assert "-cpu-float32-" in result.system_fingerprint
    assert "Paris" in output.text
    assert list(output.token_ids) == oracle_greedy(
        floats, tuple(tokenizer(SMOL).encode(PROMPT)), 24
    )
    assert 0.85 < held / (folder / "model.safetensors").stat().st_size < 1.05
