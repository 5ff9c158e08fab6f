"""Tiny models on the Triton kernels: on a GPU if there is one, or else under the interpreter."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from cuda_shards import CudaShards, assert_same_bits, long_without_gpu, run_in_random_chunks
from models import TINY, oracle_logits
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(211, size=70).tolist()
QUICK = ("llama-biased", "qwen2", "qwen3", "gpt2-scaled")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=long_without_gpu) for x in TINY]
)
def test_float32_logits_match_transformers(name, tiny_model):
    folder = tiny_model(name)
    found = CudaShards(folder, dtype="float32").prefill(TOKENS)
    np.testing.assert_allclose(found, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "theirs"),
    [("llama", "auto", torch.bfloat16), ("gpt2-scaled", "float16", torch.float16)],
)
def test_16_bit_logits_are_as_near_the_truth_as_those_of_transformers(
    name, dtype, theirs, tiny_model
):
    folder = tiny_model(name)
    truth, model = oracle_logits(folder, TOKENS).numpy(), CudaShards(folder, dtype=dtype)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=theirs)
    with torch.no_grad():
        their_error = np.std(peer(torch.tensor([TOKENS])).logits[0].float().numpy() - truth)
    assert their_error / 4 < np.std(model.prefill(TOKENS) - truth) < their_error * 1.1
    assert str(theirs).removeprefix("torch.") in model.stages[0][0].info.device_kind.split("-")


@pytest.mark.parametrize(
    ("name", "options", "longest"),
    [
        ("llama", {"shards": 2, "processors": 2}, 70),
        ("gpt2-scaled", {"stages": 2}, 20),
        pytest.param("qwen3", {"shards": 3, "processors": 64}, 100, marks=long_without_gpu),
        pytest.param("mistral", {"shards": 2, "stages": 2}, 150, marks=long_without_gpu),
        pytest.param("qwen2", {"shards": 5, "dtype": "float32"}, 40, marks=long_without_gpu),
        pytest.param("gpt2", {"shards": 2, "dtype": "float16"}, 100, marks=long_without_gpu),
    ],
)
def test_logits_keep_their_bits_whatever_the_chunks_neighbours_shards_and_stages(
    name, options, longest, tiny_model
):
    rng, folder = np.random.default_rng(1), tiny_model(name)
    texts = [rng.integers(211, size=size).tolist() for size in (longest, 7, 2)]
    plain = CudaShards(folder, dtype=options.get("dtype", "auto"))
    expected = [plain.prefill(text) for text in texts]
    run_in_random_chunks(CudaShards(folder, **options), texts, expected, rng, [1, 5, 13, 40])


def test_nan_reaches_the_tokens_that_attend_to_it_and_not_the_next_user_of_its_block(
    tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    save_file(weights, folder / "model.safetensors")
    model = CudaShards(folder)
    logits = model.prefill([5] * 10 + [200] + [7] * 4)
    assert np.isnan(logits).any(1).nonzero()[0].tolist() == list(range(10, 15))
    assert_same_bits(model.prefill([5] * 3), logits[:3])
