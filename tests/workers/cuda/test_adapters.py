"""LoRA on the Triton kernels, against PEFT and against itself in other batches and splits."""

import numpy as np
import pytest
import torch
from cuda_shards import CudaShards, assert_same_bits, long_without_gpu, run_in_random_chunks
from device_models import ADAPTERS, Spooler, controller

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cuda import capacity
from samplepool.workers.cuda.kernels.lora import DownProjection, Factors
from samplepool.workers.cuda.target import find_target

pytest.importorskip("peft")
from trainers import trained_adapter

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(211, size=40).tolist()


@pytest.mark.parametrize("name", ["llama-biased", pytest.param("gpt2", marks=long_without_gpu)])
def test_adapters_in_one_batch_give_the_logits_of_peft(name, tiny_model):
    folder = tiny_model(name)
    text = TOKENS[:5]
    theirs = [trained_adapter(folder, 1, **options) for options in ADAPTERS[name]]
    model = CudaShards(folder, dtype="float32", max_loras=2, max_lora_rank=20)
    with Spooler(folder) as spooler:
        controller(model)(adapters=dict(enumerate(map(spooler.adapter, theirs), 1)))
    found = model.logits([(row, 0, text) for row in range(3)], [[1], [2], [3]], [0, 1, 2])
    assert not len(model.logits([], [[1]], [2]))
    plain, *adapted = np.split(found, 3)
    assert_same_bits(plain, CudaShards(folder, dtype="float32").prefill(text))
    for logits, peft_model in zip(adapted, theirs, strict=True):
        with torch.no_grad():
            expected = peft_model(torch.tensor([text])).logits[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        assert np.abs(logits - plain).max() > 0.1


@long_without_gpu
@pytest.mark.parametrize(
    ("name", "options"), [("llama-biased", {"shards": 2}), ("gpt2", {"shards": 3, "stages": 2})]
)
def test_a_rows_bits_follow_its_own_adapter_only(name, options, tiny_model):
    folder = tiny_model(name)
    texts = [TOKENS, TOKENS[3:12], TOKENS[5:14], TOKENS[7:10]]
    small = CudaShards(folder, max_loras=1, max_lora_rank=20)
    load_alone = controller(small)
    # Slots 3 and 11 share a lane, and the ranks take several tiles.
    large = CudaShards(folder, max_loras=11, max_lora_rank=64, **options)
    with Spooler(folder) as spooler:
        recipes = [*ADAPTERS[name], ADAPTERS[name][0] | {"r": 17, "rank_pattern": {}}]
        adapters = [spooler.adapter(trained_adapter(folder, 2, **recipe)) for recipe in recipes]
        expected = []
        for adapter, text in zip(adapters, texts, strict=False):
            load_alone(adapters={1: adapter})
            expected.append(small.prefill(text, adapter=1))
        slots = [11, 4, 3]
        controller(large)(adapters=dict(zip(slots, adapters, strict=True)))
    expected.append(CudaShards(folder).prefill(texts[3]))
    run_in_random_chunks(large, texts, expected, np.random.default_rng(0), [1, 5, 33], [*slots, 0])


def test_a_deep_layer_is_projected_in_segments_onto_each_tokens_own_ranks():
    target = find_target("float32")
    generator = torch.Generator().manual_seed(0)
    factors = Factors.empty(target, 2, 80, (1, 1100))
    factors.down.copy_(torch.randn(2, 80, 1100, generator=generator))
    factors.ranks.copy_(torch.tensor([16, 80]))
    x = torch.randn(35, 1100, generator=generator).to(target.device)
    adapters = torch.tensor([0] + [1] * 30 + [2] * 4, dtype=torch.int32, device=target.device)
    project = DownProjection(target, 35, 80)
    low = project(factors, x, adapters).low
    torch.testing.assert_close(low[1:31, :16], x[1:31] @ factors.down[0, :16].T, atol=1e-3, rtol=0)
    torch.testing.assert_close(low[31:], x[31:] @ factors.down[1].T, atol=1e-3, rtol=0)
    assert_same_bits(project(factors, x[-1:].clone(), adapters[-1:].clone()).low, low[-1:])


def test_an_adapter_that_overflows_or_has_no_room_is_refused_by_name(tiny_model, monkeypatch):
    folder = tiny_model("llama-biased")
    control = controller(CudaShards(folder, dtype="float16", max_loras=1))
    huge = trained_adapter(folder, 1, target_modules=["v_proj"], lora_alpha=10**8)
    replacing = trained_adapter(folder, 1, modules_to_save=["norm", "lm_head"])
    monkeypatch.setattr(capacity, "free_bytes", lambda target: 1000)
    with Spooler(folder) as spooler:
        with pytest.raises(InvalidParameterError, match=r"0\.self_attn\.v_proj.*large for float16"):
            control(adapters={1: spooler.adapter(huge)})
        with pytest.raises(InvalidParameterError, match=r"lm_head\.weight.*gpu_memory_utilization"):
            control(adapters={1: spooler.adapter(replacing)})
