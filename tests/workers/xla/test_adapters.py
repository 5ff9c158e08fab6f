"""LoRA on the JAX back end, against PEFT and against itself in other batches, slots and meshes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from device_models import ADAPTERS, Spooler, controller
from jax_models import LLAMA_8B, JaxModel, jax_spec
from models import SMOL

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.xla.compiling import compilations
from samplepool.workers.weights.checkpoint import locate_weights
from samplepool.workers.xla.capacity import count_blocks, require_room, working_bytes
from samplepool.workers.xla.plan import XlaPlan

pytest.importorskip("peft")
from trainers import trained_adapter

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(200, size=150).tolist()
TEXTS = [TOKENS, TOKENS[3:140], TOKENS[9:50]]


@pytest.mark.parametrize("name", ["llama-biased", pytest.param("gpt2", marks=pytest.mark.long)])
def test_adapters_in_one_batch_give_the_logits_of_peft_and_compile_nothing(name, tiny_model):
    folder = tiny_model(name)
    theirs = [trained_adapter(folder, 1, **options) for options in ADAPTERS[name]]
    model = JaxModel(folder, max_loras=2, max_lora_rank=20, devices=2)
    compiled = compilations()
    with Spooler(folder) as spooler:
        controller(model)(adapters=dict(enumerate(map(spooler.adapter, theirs), 1)))
    text = TOKENS[:40]
    plain, *adapted = model.jumbled([text] * 3, np.random.default_rng(0), [0, 1, 2])
    assert compilations() == compiled
    np.testing.assert_array_equal(plain, model.prefill(text))
    for slot, (logits, peft_model) in enumerate(zip(adapted, theirs, strict=True), 1):
        with torch.no_grad():
            expected = peft_model(torch.tensor([text])).logits[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        np.testing.assert_array_equal(logits, model.prefill(text, adapter=slot))
        assert np.abs(logits - plain).max() > 0.1


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("llama-biased", "bfloat16", {"devices": 3}),
        ("gpt2", "float32", {"devices": 4, "stages": 2}),
        (SMOL, "float32", {"devices": 2}),
    ],
)
def test_a_rows_bits_follow_its_own_adapter_only(name, dtype, options, tiny_model):
    folder = locate_weights(SMOL, None) if name == SMOL else tiny_model(name)
    recipes = ADAPTERS.get(name, [{"r": 20}, {"modules_to_save": ["norm"]}])
    small = JaxModel(folder, dtype=dtype, max_loras=1, max_lora_rank=20)
    load_alone = controller(small)
    limits = {"max_loras": 5, "max_lora_rank": 64, "max_num_batched_tokens": 144}
    large = JaxModel(folder, dtype=dtype, **limits, **options)
    with Spooler(folder) as spooler:
        adapters = [spooler.adapter(trained_adapter(folder, 2, **recipe)) for recipe in recipes]
        expected = []
        for adapter, text in zip(adapters, TEXTS, strict=False):
            load_alone(adapters={1: adapter})
            expected.append(small.prefill(text, adapter=1))
        controller(large)(adapters=dict(zip([5, 2], adapters, strict=True)))
    expected.append(JaxModel(folder, dtype=dtype).prefill(TEXTS[2]))
    np.testing.assert_array_equal(large.prefill(TEXTS[0], adapter=5), expected[0])
    for seed in range(2):
        found = large.jumbled(TEXTS, np.random.default_rng(seed), [5, 2, 0])
        for logits, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(logits, wanted)


def chip(in_use=0):
    return SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**35, "bytes_in_use": in_use})


def test_slots_take_their_memory_from_the_cache_and_replacements_need_room():
    def planned(**options):
        spec = jax_spec(device="tpu", max_model_len=8192, max_num_seqs=256, **options)
        plan = XlaPlan(spec, LLAMA_8B, set())
        return plan, count_blocks(spec, plan, [chip()], 0).num_blocks * plan.cache_costs.block_bytes

    plan, cache_bytes = planned(max_loras=8)
    parameters = 41_943_040 + 16 * (128_256 + 4096)  # PEFT's count at rank 16, and lm_head's.
    block_bytes = plan.cache_costs.block_bytes
    assert planned()[1] - cache_bytes == pytest.approx(8 * 2 * parameters, abs=block_bytes)
    chips = [chip(), chip(in_use=2**35 - working_bytes(plan) - 2**30)]
    require_room(plan, chips, {"lm_head.weight": 2**30})
    with pytest.raises(InvalidParameterError, match=r"lm_head\.weight.*gpu_memory_utilization"):
        require_room(plan, chips, {"model.norm.weight": 8, "lm_head.weight": 2**30})
