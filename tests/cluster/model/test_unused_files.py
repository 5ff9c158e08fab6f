"""Files and options that would change the output, and that the pool passes by, are named."""

import shutil

import pytest
from model_folders import describe, edit_json, warnings_for
from models import GPT2, SMOL, TINY

from samplepool import InvalidParameterError
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.identity import identify
from samplepool.testing import make_tiny_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def test_ordinary_models_start_without_a_warning(tiny_model, caplog):
    for model in (SMOL, GPT2, *map(tiny_model, TINY)):
        assert warnings_for(model, caplog) == ""


def test_a_llama_runs_with_another_familys_arithmetic_keys_and_names_them(folder, caplog):
    edit_json(folder / "config.json", clip_qkv=1.0, use_qk_norm=True, logits_scaling=1)
    clipping, norm = warnings_for(folder, caplog).splitlines()
    assert "clip_qkv=1.0 is not applied" in clipping
    assert "use_qk_norm=True is not applied" in norm


def test_a_publishers_copy_for_its_own_code_gets_no_warning(folder, caplog):
    (folder / "consolidated.safetensors").write_text("")
    assert warnings_for(folder, caplog) == ""


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("adapter_config.json", "PEFT adapter"),
        ("adapter_model.safetensors", "PEFT adapter"),
        ("adapter_model.bin", "PEFT adapter"),
        ("sql/adapter_config.json", "PEFT adapter"),
        ("model-00001-of-00002.safetensors", "come from model.safetensors"),
        ("model.fp16.safetensors", "come from model.safetensors"),
        ("pytorch_model.bin", "come from model.safetensors"),
        ("quantize_config.json", "no quantization_config"),
        ("custom_generate/generate.py", "never run"),
    ],
)
def test_a_file_that_is_not_read_is_named(name, named, folder, caplog):
    digest = describe(folder).weights_digest
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}")
    [warning] = warnings_for(folder, caplog).splitlines()
    assert name in warning
    assert named in warning
    assert describe(folder).weights_digest == digest


@pytest.mark.parametrize("gone", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_an_adapter_alone_is_refused_with_its_base_model(gone, folder):
    edit_json(folder / "adapter_config.json", base_model_name_or_path="some/base")
    for name in gone:
        (folder / name).unlink()
    with pytest.raises(InvalidParameterError, match=r"PEFT adapter.*some/base.*merge_and_unload"):
        describe(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_custom_code_is_named(file, folder, caplog):
    edit_json(folder / file, auto_map={"AutoModelForCausalLM": "mine.Model"})
    assert f"auto_map of {folder / file}" in warnings_for(folder, caplog)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"rope_parameters": {**YARN, "attn_factor": 0.87}}, "attn_factor=0.87"),
        ("llama", {"rope_parameters": {**YARN, "mscale": 0.7}}, "mscale=0.7"),
        ("llama", {"rope_parameters": {"factor": 4.0}}, "factor=4.0"),
        ("llama", {"rope_parameters": {"type": "dynamic", "alpha": 9}}, "alpha=9"),
        ("llama3", {"rope_scaling": YARN}, "rope_parameters="),
        ("llama3", {"rope_theta": 1e6}, "rope_theta=1000000"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ("llama", {"model_type": "mistral"}, "model_type='mistral'"),
        ("gpt2", {"num_attention_heads": 10}, "num_attention_heads=10"),
    ],
)
def test_an_option_that_is_not_applied_is_named(name, changes, named, tiny_model, tmp_path, caplog):
    folder = shutil.copytree(tiny_model(name), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    [warning] = warnings_for(folder, caplog, replica_groups=[{}, {}]).splitlines()
    assert named in warning


def test_a_job_records_the_tokenizer_that_the_pool_loaded(tmp_path):
    folder = make_tiny_model(tmp_path / "model")
    model = describe(folder)
    before = identify(model, Fingerprints([], str))
    (folder / "tokenizer.json").write_text("{}")
    assert identify(model, Fingerprints([], str)) == before
