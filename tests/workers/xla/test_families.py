"""Each family on the JAX back end: against transformers, and in other batches and meshes."""

import functools

import jax
import numpy as np
import pytest
import torch
from device_models import Spooler, controller
from families import FAMILIES, VARIANTS
from jax_models import JaxModel
from memory_source import MemorySource
from models import oracle, oracle_logits, save_tiny

from samplepool.sampling.xla.compiling import compilations
from samplepool.workers.models.ops import ExpertRouter
from samplepool.workers.xla.description import Jax
from samplepool.workers.xla.experts import choose
from samplepool.workers.xla.sums import row_sums

pytest.importorskip("peft")
from trainers import trained_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TOKENS = np.random.default_rng(0).integers(200, size=150).tolist()
TEXTS = [TOKENS, TOKENS[3:140], TOKENS[9:50], TOKENS[20:22], TOKENS[7:8]]
SERVED = [name for name, (kind, *_) in FAMILIES.items() if kind not in Jax.missing_families]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# By tiny model, the options of `trainers.trained_adapter` for two adapters.
ADAPTERS = {
    "mixtral": [
        {"target_modules": ["w1", "w2", "w3", "gate"], "r": 9},
        {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
    ],
    "gpt_oss": [
        {"target_modules": [], "target_parameters": [*EXPERTS, "router.weight"]},
        {"target_modules": ["v_proj"], "target_parameters": EXPERTS[1:], "r": 17},
    ],
    "gemma4_text": [
        {},
        {"target_modules": ["embed_tokens", "embed_tokens_per_layer", "k_proj"]},
    ],
    "deepseek_v3": [{}, {"target_modules": [], "target_parameters": [*EXPERTS, "gate.weight"]}],
}
# XLA's CPU library picks its kernels by the shapes, so these have those of real models.
WIDE = {
    "granitemoe": {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8},
    "gemma4_text-moe": {"head_dim": 256, "global_head_dim": 512, "moe_intermediate_size": 704},
    "gpt_oss": {"head_dim": 64, "intermediate_size": 720, "num_attention_heads": 16},
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 64,
    },
}
loaded = functools.cache(JaxModel)


def cases(names, *usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.long) for name in names]


def assert_same_bits(plain, other):
    expected = [plain.prefill(text) for text in TEXTS]
    assert np.isfinite(expected[0]).all()
    for seed in range(2):
        found = other.jumbled(TEXTS, np.random.default_rng(seed))
        for logits, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(logits, wanted)


def chosen_by(model, text):
    """The experts that transformers' routers choose, as [tokens, layers, top_k]."""
    chosen = []

    def note(module, inputs):
        chosen.append(inputs[1].sort().values)

    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(note) for module in experts]
    with torch.no_grad():
        model(torch.tensor([text]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1)


@pytest.mark.parametrize(
    "name", cases([*SERVED, *VARIANTS], "gemma4_text", "gpt_oss", "gpt_neox", "deepseek_v3")
)
def test_logits_match_transformers(name, tiny_model):
    folder = tiny_model(name)
    logits = loaded(folder).prefill(TOKENS)
    np.testing.assert_allclose(logits, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", cases(SERVED, "gpt_oss", "olmo2"))
def test_logits_keep_their_bits_whatever_the_batch_chunks_mesh_and_stages(name, tiny_model):
    """Of four devices, two share a KV head, and one has none of the six heads."""
    folder = tiny_model(name)
    assert_same_bits(loaded(folder), JaxModel(folder, devices=4, stages=2))


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", WIDE)
def test_wide_layers_keep_their_bits_in_every_bucket(name, dtype, tmp_path):
    kind, saved_as, options = FAMILIES[name]
    save_tiny(name, tmp_path, {name: (kind, saved_as, options | WIDE[name] | {"hidden_size": 768})})
    other = JaxModel(tmp_path, dtype=dtype, devices=3, max_num_batched_tokens=144)
    assert_same_bits(JaxModel(tmp_path, dtype=dtype, threads=1), other)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_a_tpus_graphs_match_transformers_with_the_same_bits_in_any_chunks(
    name, tiny_model, tpu_kernel
):
    folder = tiny_model(name)
    model = JaxModel(folder, device="tpu", dtype="float32", devices=2)
    expected = oracle_logits(folder, TOKENS)
    np.testing.assert_allclose(model.prefill(TOKENS), expected, atol=1e-4, rtol=0)
    assert_same_bits(model, model)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "gpt_oss", "deepseek_v3"], "deepseek_v3"))
def test_the_routed_experts_are_those_of_transformers(name, tiny_model):
    folder = tiny_model(name)
    model = loaded(folder)
    model.prefill(TOKENS[:27])
    expected = chosen_by(oracle(folder), TOKENS[:27])
    np.testing.assert_array_equal(model.routed_experts(11), expected[16:])


@pytest.mark.parametrize("name", cases(ADAPTERS, "mixtral"))
def test_adapters_in_one_batch_give_the_logits_of_peft_and_compile_nothing(name, tiny_model):
    folder = tiny_model(name)
    theirs = [trained_adapter(oracle(folder), 1, **options) for options in ADAPTERS[name]]
    model = JaxModel(folder, max_loras=2, max_lora_rank=20, devices=2)
    compiled = compilations()
    with Spooler(folder) as spooler:
        controller(model)(adapters=dict(enumerate(map(spooler.adapter, theirs), 1)))
    text = TOKENS[:40]
    plain, *adapted = model.jumbled([text] * 3, np.random.default_rng(0), [0, 1, 2])
    np.testing.assert_array_equal(plain, model.prefill(text))
    for slot, (logits, peft_model) in enumerate(zip(adapted, theirs, strict=True), 1):
        with torch.no_grad():
            expected = peft_model(torch.tensor([text])).logits[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        np.testing.assert_array_equal(logits, model.prefill(text, adapter=slot))
        assert np.abs(logits - plain).max() > 0.02

    if name != "gemma4_text":
        model.logits([(slot, 0, text[:5]) for slot in range(3)], [[1], [2], [3]], [0, 1, 2])
        expected = torch.cat([chosen_by(one, text[:5]) for one in (oracle(folder), *theirs)])
        np.testing.assert_array_equal(model.routed_experts(15), expected)
    assert compilations() == compiled


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_updates_and_sleep_give_the_bits_of_a_fresh_load(name, tiny_model, tmp_path):
    folder = tiny_model(name)
    first = MemorySource.of_folder(folder)
    second = first.retrained().tensors
    parts = ("experts.3.", "experts.down_proj", "embed_tokens", "kv_b_proj")
    some = {key: values for key, values in second.items() if any(part in key for part in parts)}
    model = JaxModel(folder, devices=2)
    control = controller(model)
    with Spooler(folder) as spooler:
        for level, changed in enumerate([some, second], 1):
            saved = MemorySource(first.tensors | changed).save(tmp_path / str(level), folder)
            expected = JaxModel(saved).prefill(TOKENS[:50])
            compiled = compilations()
            assert not np.array_equal(model.prefill(TOKENS[:50]), expected)
            weights = spooler.weights(changed)
            control(weights=weights)
            np.testing.assert_array_equal(model.prefill(TOKENS[:50]), expected)
            control(weights=weights, sleep_level=level)
            control(weights=weights)
            np.testing.assert_array_equal(model.prefill(TOKENS[:50]), expected)
            assert compilations() == compiled


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalizes", [True, False])
def test_a_routers_weights_keep_their_bits_in_every_bucket(scoring, renormalizes):
    """XLA's CPU library takes over the operations around a reduction of 4,096 numbers or more."""
    router = ExpertRouter(logits=None, top_k=8, scoring=scoring, renormalizes=renormalizes)
    logits = np.random.default_rng(0).normal(size=(512, 32)).astype(np.float32)

    @jax.jit
    def weights(rows):
        return choose(rows, router, gains=None, choice_bias=None, sums=row_sums).weights

    for rows in (64, 128, 512):
        np.testing.assert_array_equal(weights(logits[:rows])[:16], weights(logits[:16]))
