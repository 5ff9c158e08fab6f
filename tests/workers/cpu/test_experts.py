import gc
import re
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from local_shards import LocalShards
from models import oracle, save_tiny
from safetensors.torch import load_file, save_file

from samplepool.workers.registry import load_shard
from samplepool.workers.transport.region import create_region
from samplepool.workers.weights.source import FolderSource

TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()


def routing(shards, tokens):
    shards.prefill(tokens)
    first, *others = (runner._backend.routed_experts(len(tokens)) for runner in shards.runners)
    assert all((other == first).all() for other in others)
    return first


def edited(folder, target, edit):
    shutil.copytree(folder, target)
    weights = load_file(target / "model.safetensors")
    edit(weights)
    save_file(weights, target / "model.safetensors")
    return target


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_tokens_go_to_the_experts_that_transformers_chooses(name, tiny_model):
    model = oracle(tiny_model(name))
    chosen = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
        for key, module in model.named_modules()
        if key.endswith(".experts")
    ]
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
    for hook in hooks:
        hook.remove()
    ours = routing(LocalShards(tiny_model(name), 2), TOKENS)
    np.testing.assert_array_equal(ours, torch.stack(chosen, 1))


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("value", [0, float("nan")])
def test_among_equal_or_broken_scores_the_lowest_ids_win(name, value, tiny_model, tmp_path):
    def level(weights):
        for key, tensor in weights.items():
            if ".mlp.gate." in key:
                tensor.fill_(value)

    ids = routing(LocalShards(edited(tiny_model(name), tmp_path / "model", level)), TOKENS)
    assert (ids == [0, 1, 2]).all()


def test_an_expert_reaches_only_the_tokens_that_go_to_it(tiny_model, tmp_path):
    def spoil(weights):
        weights["model.layers.1.block_sparse_moe.experts.3.w2.weight"].fill_(float("nan"))

    sound = LocalShards(tiny_model("mixtral"))
    goes_there = (routing(sound, TOKENS)[:, 1] == 3).any(1)
    assert 10 < goes_there.sum() < 140
    logits = LocalShards(edited(tiny_model("mixtral"), tmp_path / "model", spoil)).prefill(TOKENS)
    assert np.isnan(logits[goes_there]).all()
    np.testing.assert_array_equal(logits[~goes_there], sound.prefill(TOKENS)[~goes_there])


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss"])
def test_each_shard_reads_and_holds_only_its_share_of_the_experts(
    model_type, tmp_path, monkeypatch
):
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}
    save_tiny(
        "moe", tmp_path, {"moe": (model_type, torch.float32, sizes | {"num_local_experts": 16})}
    )
    total = (tmp_path / "model.safetensors").stat().st_size
    read = FolderSource.read
    sizes_read = []

    def counted(self, weight):
        values = read(self, weight)
        sizes_read.append(values.nbytes)
        return values

    monkeypatch.setattr(FolderSource, "read", counted)
    shards = LocalShards(tmp_path, 4)
    assert 0.99 * total < sum(sizes_read) < 1.02 * total
    assert max(sizes_read) <= 256 * 128 * 4 / 4  # A quarter of one matrix of one expert.
    assert all(0.24 < runner.info.weight_bytes / total < 0.27 for runner in shards.runners)


def private_memory():
    """It leaves out the checkpoint's mapped pages, which the system can drop at any time."""
    gc.collect()
    return int(re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize(
    "model_type",
    ["granitemoe", *(pytest.param(x, marks=pytest.mark.long) for x in ("mixtral", "gpt_oss"))],
)
def test_loading_a_shard_takes_only_the_memory_of_its_share(model_type, tiny_model, tmp_path):
    sizes = {"vocab_size": 128, "hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}
    save_tiny(
        "moe", tmp_path, {"moe": (model_type, torch.float32, sizes | {"num_local_experts": 32})}
    )
    total = (tmp_path / "model.safetensors").stat().st_size
    warm = LocalShards(tiny_model(model_type), 4, max_num_batched_tokens=16, max_num_seqs=16)
    spec = replace(warm.spec, model=str(tmp_path), folder=str(tmp_path))

    before = private_memory()
    tracemalloc.start()  # It sees the arrays that come and go, and not the arenas, which stay.
    try:
        shard = load_shard(spec, 1, create_region(), 0)
        passing = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    held = private_memory() - before
    assert shard.info.weight_bytes < 0.26 * total
    assert 0.2 * total < held < 0.38 * total  # Each arena is rounded up to huge pages.
    assert passing < 0.06 * total
