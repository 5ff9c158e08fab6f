import json
import shutil

import numpy as np
import pytest
import torch
from local_shards import LocalShards
from models import GPT2, SMOL, TINY, oracle_logits, tokenizer
from safetensors.torch import load_file, save_file

from samplepool import InvalidParameterError
from samplepool.workers.models import architecture_for
from samplepool.workers.models.split import Split
from samplepool.workers.weights.checkpoint import locate_weights, read_json
from samplepool.workers.weights.source import FolderSource

TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()


def edited_copy(source, target, **changes):
    shutil.copytree(source, target)
    (target / "config.json").write_text(json.dumps(read_json(source / "config.json") | changes))
    return target


@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers_with_the_same_bits_at_any_shard_count(name, tiny_model):
    folder = tiny_model(name)
    whole = LocalShards(folder).prefill(TOKENS)
    np.testing.assert_allclose(whole, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)
    for shards in (2, 3, 5):
        np.testing.assert_array_equal(LocalShards(folder, shards).prefill(TOKENS), whole)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_a_real_models_distribution_matches_transformers(model):
    ids = tokenizer(model).encode("Hello, my name is Ada, and I keep bees on a roof. " * 6)
    ours = torch.from_numpy(LocalShards(locate_weights(model, None), threads=2).prefill(ids))
    torch.testing.assert_close(
        ours.softmax(-1), oracle_logits(model, ids).softmax(-1), atol=1e-4, rtol=0
    )


def test_the_older_spelling_of_rope_scaling_means_the_same(tiny_model, tmp_path):
    source = tiny_model("llama2-linear")
    scaling = {"type": "linear", "factor": 4.0}
    older = edited_copy(
        source, tmp_path / "m", rope_parameters=None, rope_theta=500.0, rope_scaling=scaling
    )
    np.testing.assert_array_equal(*(LocalShards(f).prefill(TOKENS) for f in (source, older)))


def test_each_shard_reads_only_its_own_slice(monkeypatch):
    folder, read, sizes = locate_weights(SMOL, None), FolderSource.read, []

    def counted(self, weight):
        sizes.append((values := read(self, weight)).nbytes)
        return values

    monkeypatch.setattr(FolderSource, "read", counted)
    shards = LocalShards(folder, 2)
    total = (folder / "model.safetensors").stat().st_size
    # Nine query heads over three key-value heads: both shards need the middle one.
    assert total < sum(sizes) < 1.03 * total
    # Each holds its half in 12 bits a weight, but for the rare ones.
    assert all(0.38 < runner.info.weight_bytes / total < 0.42 for runner in shards.runners)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("qwen2", {"layer_types": 3}, "layer_types"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"intermediate_size": 151}, "gate_proj.weight has shape"),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("llama", {"num_hidden_layers": 1}, "no use for the tensor model.layers.1"),
        ("llama-biased", {"mlp_bias": False}, "no use for the tensor .*bias"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(name, changes, named, tiny_model, tmp_path):
    with pytest.raises(InvalidParameterError, match=named):
        LocalShards(edited_copy(tiny_model(name), tmp_path / "model", **changes))


def test_damaged_and_quantized_weights_are_refused(tiny_model, tmp_path):
    folder = edited_copy(tiny_model("llama"), tmp_path / "model")
    path = folder / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)
    with pytest.raises(InvalidParameterError, match="stored as I8"):
        LocalShards(folder)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InvalidParameterError, match="cannot read"):
        LocalShards(folder)
    path.unlink()
    with pytest.raises(InvalidParameterError, match="only safetensors"):
        LocalShards(folder)
    (folder / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(InvalidParameterError, match="no weight_map"):
        LocalShards(folder)


@pytest.mark.parametrize("name", ["qwen2-yarn", "llama3"])
def test_a_top_level_original_length_wins_as_in_transformers(name, tiny_model, tmp_path):
    folder = edited_copy(tiny_model(name), tmp_path / "m", original_max_position_embeddings=24)
    ours = LocalShards(folder).prefill(TOKENS)
    np.testing.assert_allclose(ours, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "longest"), [("llama2-linear", 256), ("qwen2-yarn", 256), ("llama2-dynamic", 64)]
)
def test_a_scaling_extends_the_context_unless_it_is_dynamic(name, longest, tiny_model):
    config = read_json(tiny_model(name) / "config.json") | {"max_position_embeddings": 64}
    assert architecture_for(config)(config, set(), Split()).shape.max_positions == longest
