"""Which back end gets a model, on clusters that this machine cannot provide."""

import json

import pytest
from family_folders import multimodal_model
from model_folders import describe
from transformers import GenerationConfig

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.jobs.manifest import Manifest
from samplepool.cluster.model.backend_choice import choose_backend
from samplepool.cluster.model.prompts import encode_prompt
from samplepool.cluster.replicas import hardware
from samplepool.workers.vllm.description import Vllm
from samplepool.workers.weights.checkpoint import read_config

CPU, GPU, TPU = {"CPU": 8}, {"GPU": 2}, {"TPU": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def choose(monkeypatch, tiny_model):
    def on(node, name, has_vllm=True, keys=None, **options):
        listed = [{"NodeID": 0, "Alive": True, "Resources": node}]
        monkeypatch.setattr(hardware.ray, "nodes", lambda: listed)
        monkeypatch.setattr(hardware, "_probe_node", lambda *_: hardware.Probe(True, None))
        monkeypatch.setattr(
            Vllm, "install_problem", lambda *_: None if has_vllm else "it is absent"
        )
        model = read_config(tiny_model(name)) | (keys or {})
        choice = choose_backend(model, PoolConfig(**options), hardware.best_device)
        config = hardware.resolve_hardware(choice.config, own_ray=False)
        assert bool(choice.warnings) == (config.backend == "vllm" != options.get("backend"))
        return config.device, config.backend

    return on


@pytest.mark.parametrize(
    ("node", "name", "options", "chosen"),
    [
        (CPU, "qwen3_moe", {}, ("cpu", "native")),
        (GPU, "qwen3_moe", {}, ("cuda", "native")),
        (TPU, "qwen3_moe", {}, ("tpu", "jax")),
        (GPU, "qwen3_moe", {"backend": "vllm"}, ("cuda", "vllm")),
        (GPU, "qwen3_moe", {"dtype": "bfloat16"}, ("cuda", "native")),
        (CPU, "qwen3_5_text", {}, ("cpu", "native")),
        # These ran on vLLM before we had the models, and our kernels still cannot take them.
        (CPU, "qwen3_moe", {"dtype": "bfloat16"}, ("cpu", "vllm")),
        (GPU, "qwen3_moe", {"dtype": "float16", "device": "cpu"}, ("cpu", "vllm")),
        (TPU, "qwen3_moe", {"dtype": "float16"}, ("cpu", "vllm")),
        (GPU, "llama", {"keys": {"quantization_config": FP8}}, ("cuda", "vllm")),
        (CPU, "llama", {"keys": {"quantization_config": {"quant_method": "awq"}}}, ("cpu", "vllm")),
    ],
)
def test_auto_takes_our_kernels_where_they_can_run_and_else_vllm(
    choose, node, name, options, chosen
):
    assert choose(node, name, **options) == chosen


@pytest.mark.parametrize("node", [GPU, TPU])
def test_auto_passes_over_chips_on_which_nothing_runs_the_model(choose, node, caplog):
    assert choose(node, "qwen3_5_text") == ("cpu", "native")
    [warning] = caplog.messages
    assert f"Not using the {next(iter(node))}s" in warning
    assert "cannot run qwen3_5_text" in warning


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_5_text", {"device": "cuda"}, "model: backend native on cuda cannot run qwen3_5_t"),
        ("qwen3_5_moe_text", {"backend": "jax"}, "model: backend jax on .* run qwen3_5_moe_text"),
        ("qwen3_5_text", {"devices_per_shard": 2, "tensor_parallel_size": 2}, "model: backend jax"),
        ("qwen3_moe", {"dtype": "bfloat16", "has_vllm": False}, "dtype: .* float32.* is absent"),
        ("qwen3_5_text", {"dtype": "bfloat16"}, "dtype: .* float32.* recurrent"),
        ("llama", {"dtype": "bfloat16"}, "dtype: .* float32"),
        ("gemma4_text", {"pipeline_parallel_size": 4}, "pipeline_parallel_size: .* share their"),
    ],
)
def test_a_missing_pair_is_named_before_loading(choose, name, options, message):
    with pytest.raises(InvalidParameterError, match=f"^{message}"):
        choose(CPU, name, **options)


def stored_job(fingerprint):
    settings = {"model": fingerprint, "max_model_len": 64}
    stored = {"format": "samplepool-job", "version": 1, "seed": 1, "model": "a"}
    stored |= {"request_settings": {}, "pool_settings": settings}
    return Manifest.decode(json.dumps(stored).encode(), "job.json")


def test_a_job_that_began_on_vllm_resumes_there_unless_it_is_told_otherwise():
    job = stored_job("12ab-cuda-sm90-bfloat16-flash_attn-vllm0.32.0-tp1-noise1")
    groups = [{}, {"backend": "auto"}, {"backend": "native"}]
    config = PoolConfig(**job.complete({"replica_groups": groups}))
    assert [group.backend for group in config.groups().values()] == ["vllm", "vllm", "native"]
    assert job.complete({})["backend"] == job.complete({"backend": "auto"})["backend"] == "vllm"
    assert job.complete({"backend": "native"})["backend"] == "native"
    assert "backend" not in stored_job("12ab-cpu-float32-kernels1-noise1").complete({})


def test_a_multimodal_models_generation_settings_are_those_of_transformers(tmp_path, caplog):
    multimodal_model("gemma3_text").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = read_config(tmp_path) | {"top_k": 7}
    config["text_config"] |= {"eos_token_id": [5, 6], "top_p": 0.5, "top_k": 9}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = GenerationConfig.from_model_config(config)
    model = describe(tmp_path)
    assert model.end_token_ids == {*expected.eos_token_id} == {5, 6}
    assert model.defaults == {"top_p": expected.top_p, "top_k": expected.top_k}
    assert not [record for record in caplog.records if record.name == "samplepool"]
    # They are part of the fingerprint, which stored jobs have without them.
    assert describe(tmp_path, backend="vllm").end_token_ids == set()


def test_a_prompt_with_an_image_is_refused_as_such():
    prompt = {"prompt": "what is this?", "multi_modal_data": {"image": b""}}
    with pytest.raises(InvalidParameterError, match=r"^multi_modal_data: .* text model only"):
        encode_prompt(prompt, None, 10, 10)
