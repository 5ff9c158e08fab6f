"""The families beyond the first five on the Triton kernels, against transformers and themselves."""

import numpy as np
import pytest
import torch
from cuda_shards import CudaShards, assert_same_bits, long_without_gpu, run_in_random_chunks
from device_models import Spooler, controller
from families import FAMILIES, VARIANTS
from models import oracle, oracle_logits

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()
ON_CUDA = [name for name in FAMILIES | VARIANTS if not name.startswith(("qwen3_5", "deepseek"))]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def long(*values):
    return pytest.param(*values, marks=long_without_gpu)


@pytest.mark.parametrize(
    "name", [name if name in ("gemma4_text", "gpt_oss") else long(name) for name in ON_CUDA]
)
def test_float32_logits_match_transformers_beyond_the_window(name, tiny_model):
    folder = tiny_model(name)
    found = CudaShards(folder, dtype="float32").prefill(TOKENS[:48])
    np.testing.assert_allclose(found, oracle_logits(folder, TOKENS[:48]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "longest"),
    [
        ("mixtral", {"shards": 2}, 3),
        long("gemma4_text-moe", {"shards": 3, "stages": 2, "processors": 64}, 70),
        long("qwen3_moe", {"shards": 2, "stages": 3}, 70),
        long("mixtral", {"shards": 3, "dtype": "float16"}, 70),
        long("granitemoe", {"shards": 2, "dtype": "float32"}, 30),
        long("gpt_oss", {"shards": 4, "dtype": "float32"}, 40),
        long("gemma3_text", {"shards": 2, "stages": 2}, 70),
        long("gemma4_text", {"shards": 2, "stages": 2}, 70),
        long("phi3", {"shards": 2}, 70),
        long("olmo2", {"shards": 3}, 30),
        long("smollm3", {"shards": 2}, 30),
        long("gpt_neox", {"shards": 4}, 30),
    ],
)
def test_logits_keep_their_bits_whatever_the_chunks_neighbours_shards_and_stages(
    name, options, longest, tiny_model
):
    folder = tiny_model(name)
    texts = [TOKENS[:longest], TOKENS[100:103]]
    plain = CudaShards(folder, dtype=options.get("dtype", "auto"))
    expected = [plain.prefill(text) for text in texts]
    rng = np.random.default_rng(1)
    run_in_random_chunks(CudaShards(folder, **options), texts, expected, rng, [1, 5, 13, 40])


@pytest.mark.parametrize("stages", [long(1), 3])
def test_the_routed_experts_are_those_of_transformers(stages, tiny_model):
    folder = tiny_model("qwen3_moe")  # Its second layer has no experts.
    model = CudaShards(folder, dtype="float32", stages=stages)
    model.prefill(TOKENS[:5])
    found = torch.cat([backend.routed_experts(5).cpu() for backend in model.backends], 1)
    with torch.no_grad():
        result = oracle(folder)(torch.tensor([TOKENS[:5]]), output_router_logits=True)
    expected = torch.stack(result.router_logits, 1).topk(3).indices.sort().values
    assert found.tolist() == expected.tolist()


@long_without_gpu
def test_sliding_layers_use_their_own_blocks_and_none_that_is_behind_the_window(tiny_model):
    model = CudaShards(tiny_model("gpt_oss"))
    [backend] = model.backends
    expected = model.prefill(TOKENS)
    backend.allocate_cache()
    assert (backend.info.window, backend.info.num_window_blocks > 2) == (19, True)
    # The window has two blocks, and takes the first one again for the text's last tokens.
    for start, stop, window_table in [(0, 100, [2, 1, 0]), (100, 150, [10**6, 1, 2])]:
        chunk = 0, start, TOKENS[start:stop]
        found = model.logits([chunk], [[9, 7, 8]], window_tables=[window_table])
        assert_same_bits(found, expected[start:stop])
    sliding, full = (keys.flatten(1).any(1) for keys, _ in backend._cache.layers.values())
    assert sliding[1:].nonzero().flatten().add(1).tolist() == [1, 2]
    assert full[1:].nonzero().flatten().add(1).tolist() == [7, 8, 9]


# By tiny model, the options of two `trainers.trained_adapter`.
ADAPTERS = {
    "gpt_oss": [
        {"target_modules": [], "target_parameters": [*EXPERTS, "router.weight"], "r": 17},
        {"target_modules": ["lm_head"], "modules_to_save": ["0.mlp", "1.self_attn"]},
    ],
    "qwen3_moe": [
        {},
        {"target_modules": ["q_proj"], "target_parameters": ["2.mlp.experts.down_proj"]},
    ],
    "gemma4_text-moe": [
        {"target_parameters": EXPERTS},
        {"target_modules": ["k_proj"], "modules_to_save": ["router"]},
    ],
    "gemma4_text": [{}, {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]}],
    "phi3": [{}, {"target_modules": ["o_proj"], "modules_to_save": ["gate_up_proj"]}],
    "gpt_neox": [{}, {"target_modules": ["lm_head", "query_key_value"]}],
}


def with_adapters(folder, peft_models, slots, **options):
    model = CudaShards(folder, max_loras=max(slots), max_lora_rank=20, **options)
    with Spooler(folder) as spooler:
        controller(model)(adapters=dict(zip(slots, map(spooler.adapter, peft_models), strict=True)))
    return model


def trained_adapters(folder, name):
    pytest.importorskip("peft")
    from trainers import trained_adapter

    return [trained_adapter(folder, 1, **options) for options in ADAPTERS[name]]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", [name if name == "gpt_oss" else long(name) for name in ADAPTERS])
def test_adapters_in_one_batch_give_the_logits_of_peft(name, tiny_model):
    folder = tiny_model(name)
    text = TOKENS[:4]
    theirs = trained_adapters(folder, name)
    model = with_adapters(folder, theirs, [1, 2], dtype="float32")
    found = model.logits([(row, 0, text) for row in range(3)], [[1], [2], [3]], [0, 1, 2])
    plain, *adapted = np.split(found, 3)
    np.testing.assert_allclose(plain, oracle_logits(folder, text), atol=1e-4, rtol=0)
    for logits, peft_model in zip(adapted, theirs, strict=True):
        with torch.no_grad():
            expected = peft_model(torch.tensor([text])).logits[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        assert np.abs(logits - plain).max() > 0.02


@long_without_gpu
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text-moe"])
def test_a_rows_bits_follow_its_own_adapter_only(name, tiny_model):
    folder = tiny_model(name)
    texts = [TOKENS[:40], TOKENS[3:12], TOKENS[7:10]]
    theirs = trained_adapters(folder, name)
    expected = [
        with_adapters(folder, [peft_model], [1]).prefill(text, adapter=1)
        for peft_model, text in zip(theirs, texts, strict=False)
    ]
    expected.append(CudaShards(folder).prefill(texts[2]))
    model = with_adapters(folder, theirs, [3, 2], shards=2)
    run_in_random_chunks(model, texts, expected, np.random.default_rng(0), [1, 5, 33], [3, 2, 0])
