"""Every graph lowers for a TPU. Where libtpu is installed, its compiler takes them too."""

import functools
import importlib.util
import re

import jax
import numpy as np
import pytest
import transformers
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh
from jax_models import LLAMA_8B, jax_spec

from samplepool.workers.capacity import CacheSize
from samplepool.workers.xla.capacity import working_bytes
from samplepool.workers.xla.graphs import XlaGraphs
from samplepool.workers.xla.plan import XlaPlan

pytestmark = pytest.mark.slow

SMOL_SIZES = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
GPT2 = {"model_type": "gpt2", "vocab_size": 50_257, "n_embd": 768, "n_head": 12, "n_layer": 6}
LIMITS = {"max_num_seqs": 512, "max_num_batched_tokens": 512, "max_model_len": 2048}
CHIP = AbstractDevice("TPU v6 lite", num_cores=1, platform="tpu")
SMALL = {"max_num_batched_tokens": 16, "max_model_len": 1024}
ADAPTERS = {"max_loras": 3, "max_lora_rank": 24}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}
long = functools.partial(pytest.param, marks=pytest.mark.long)


def graphs_of(config, mesh, **options):
    plan = XlaPlan(jax_spec(device="tpu", devices=mesh.size, **LIMITS | options), config, set())
    return plan, list(XlaGraphs(plan, mesh, CacheSize(1000, plan.window, 1000)))


def usual_config(model_type, **options):
    """transformers' defaults, which are the sizes of a real model."""
    return transformers.AutoConfig.for_model(model_type, **options).to_dict()


def lowered(graphs):
    """Each graph's name and text."""
    for name, function, arguments in graphs:
        text = jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
        assert not re.search(r"tensor<(\d+x)*(f64|u?i64)>", re.sub(r"dense<.*", "", text)), name
        yield name, text


@pytest.mark.parametrize(
    ("config", "devices", "options", "count"),
    [
        (LLAMA_8B, 4, {}, 28),
        pytest.param(LLAMA_8B, 1, {}, 28, marks=pytest.mark.long),
        (LLAMA_8B | SMOL_SIZES, 2, SMALL, 4),
        (GPT2, 1, SMALL | {"dtype": "float32"}, 4),
        (LLAMA_8B | SMOL_SIZES, 2, SMALL | ADAPTERS, 12),
        pytest.param(LLAMA_8B, 4, ADAPTERS, 60, marks=pytest.mark.long),
    ],
)
def test_every_graph_lowers_for_a_tpu(config, devices, options, count):
    mesh = AbstractMesh((devices,), ("model",), abstract_device=CHIP)
    _, graphs = graphs_of(config, mesh, **options)
    assert len(graphs) == count
    for name, text in lowered(graphs):
        assert ("tpu_custom_call" in text) == (name.startswith("layers") and "slot" not in name)


@pytest.mark.parametrize(
    ("model_type", "options", "has_kernel", "kinds"),
    [
        ("qwen3_moe", {"num_hidden_layers": 7}, True, 1),
        long("mixtral", {"sliding_window": 512}, True, 1),
        long("granitemoe", {}, True, 1),
        long("gemma3_text", {}, False, 2),
        long("gemma3_text", {"head_dim": 128}, True, 2),
        # Sliding and full layers, each with keys of their own or with an earlier layer's.
        long("gemma4_text", {"num_hidden_layers": 29, "num_kv_shared_layers": 11}, False, 4),
        long("gemma4_text", GEMMA4_EXPERTS, False, 2),
        long("phi3", {}, True, 1),
        long("olmo2", {}, True, 1),
        long("smollm3", {}, True, 1),
        long("gpt_neox", {}, True, 1),
        long("gpt_oss", {}, False, 1),
        long("deepseek_v3", {}, False, 2),
    ],
)
def test_each_family_lowers_for_a_tpu_and_its_like_layers_share_a_graph(
    model_type, options, has_kernel, kinds
):
    mesh = AbstractMesh((4,), ("model",), abstract_device=CHIP)
    _, graphs = graphs_of(usual_config(model_type, **options), mesh, **SMALL | ADAPTERS)
    layers = [text for name, text in lowered(graphs) if re.match(r"layers \d+ 16", name)]
    assert len(layers) == 2 * kinds  # With adapters, and without.
    assert all(("tpu_custom_call" in text) == has_kernel for text in layers)


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
@pytest.mark.parametrize(
    ("topology", "config", "devices", "options"),
    [
        ("v6e:2x2", LLAMA_8B, 1, {}),
        ("v6e:2x2", LLAMA_8B, 4, ADAPTERS),
        ("v5e:2x4", LLAMA_8B, 8, {}),
        ("v5e:2x2", LLAMA_8B | SMOL_SIZES, 4, SMALL),
        ("v4:2x2x1", GPT2, 1, SMALL | {"dtype": "float32"}),
    ],
)
def test_the_tpu_compiler_takes_every_graph_and_copies_no_cache(
    topology, config, devices, options, monkeypatch
):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")  # Or libtpu asks the cloud's metadata server.
    chips = topologies.get_topology_desc(topology, "tpu").devices[:devices]
    plan, graphs = graphs_of(config, Mesh(np.array(chips), ("model",)), **options)
    costs = plan.cache_costs
    layer_cache = 1000 * (costs.block_bytes + costs.window_block_bytes) // len(plan.caches)
    for name, function, arguments in graphs:
        memory = function.lower(*arguments).compile().memory_analysis()
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        if name.endswith("empty slots"):
            assert memory.temp_size_in_bytes + fresh < 1.1 * plan.adapter_bytes, name
            continue
        assert memory.temp_size_in_bytes + fresh < working_bytes(plan), name
        if name.startswith("layers"):
            assert memory.temp_size_in_bytes + fresh < layer_cache, name
