"""New weights, and sleep, through vLLM's own loader."""

import shutil

import numpy as np
import psutil
import pytest
import torch
import transformers
from models import SMOL, oracle_logits
from safetensors.torch import load_file, save_file

from samplepool import Pool, SamplingParams
from samplepool.testing import kill_shard

PROMPT = list(range(3, 160))  # It fills a block, which the prefix cache then keeps.
PARAMS = SamplingParams(seed=5, max_tokens=12, logprobs=3, ignore_eos=True)
OPTIONS = {"backend": "vllm", "kv_cache_tokens": 512, "max_model_len": 256}


def sample(pool):
    [output] = pool.generate({"prompt_token_ids": PROMPT}, PARAMS)[0].outputs
    return output.token_ids, output.logprobs


def retrain(original, folder):
    """A copy with other values in every tensor."""
    shutil.copytree(original, folder)
    generator = torch.Generator().manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    for tensor in tensors.values():
        tensor *= 0.5 + torch.rand(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_tied_llama(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=211, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("name", "shards"), [("llama", 1), ("experts", 2)])
def test_updated_weights_give_a_fresh_pools_bits(name, shards, foreign_model, tmp_path):
    if name == "llama":
        old = save_tied_llama(tmp_path / "old")
    else:
        old = shutil.copytree(foreign_model(name), tmp_path / "old")
    new = retrain(old, tmp_path / "new")
    with Pool(new, tensor_parallel_size=shards, **OPTIONS) as fresh:
        expected = sample(fresh)

    tensors = load_file(new / "model.safetensors")
    with Pool(old, tensor_parallel_size=shards, **OPTIONS) as pool:
        before = sample(pool)
        norm = "model.norm.weight"
        pool.update_weights({norm: tensors.pop(norm)})
        assert sample(pool) not in (before, expected)
        pool.update_weights(tensors)
        assert sample(pool) == expected

        shutil.rmtree(old)
        pool.sleep()
        pool.wake_up()
        assert sample(pool) == expected
        assert pool.status().replicas[0].restarts == 0
        kill_shard(pool, shard=shards - 1)
        assert sample(pool) == expected
        assert pool.status().replicas[0].restarts == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["dense", "wrapped"])
def test_a_module_gives_the_logprobs_of_transformers(name, foreign_model, tmp_path):
    new = retrain(foreign_model(name), tmp_path / "new")
    with Pool(foreign_model(name), **OPTIONS) as pool:
        pool.update_weights(transformers.AutoModelForCausalLM.from_pretrained(new))
        ids, logprobs = sample(pool)
        assert pool.status().replicas[0].restarts == 0
    logits = oracle_logits(new, PROMPT + ids[:-1])[len(PROMPT) - 1 :]
    found = [told[token].logprob for token, told in zip(ids, logprobs, strict=True)]
    assert np.abs(found - logits.log_softmax(1)[range(len(ids)), ids].numpy()).max() < 1e-4


@pytest.mark.long
def test_sleep_gives_back_the_weights_and_the_cache():
    with Pool(SMOL, **OPTIONS | {"kv_cache_tokens": 8192}) as pool:
        expected = sample(pool)
        [shard] = pool.status().shards
        process = psutil.Process(shard.pid)
        awake = process.memory_info().rss
        pool.sleep()
        asleep = process.memory_info().rss
        cache_bytes = 8192 * 30 * 2 * 3 * 64 * 4  # Layers, keys and values, heads, width, float32.
        print(f"{awake >> 20} MiB awake, and {asleep >> 20} asleep")
        assert awake - asleep > 0.95 * (shard.weight_bytes + cache_bytes)
        pool.wake_up()
        assert sample(pool) == expected
        assert pool.status().shards[0].pid == shard.pid
