"""`compute_dtype`, `kv_cache_dtype` and `quantization`, in whole pools."""

import numpy as np
import pytest
import torch
from arithmetics import ARITHMETICS, FASTEST, NARROW
from families import FAMILIES
from local_shards import LocalShards
from models import load, oracle_logits
from threaded_pool import ThreadedPool
from trainers import bits, retrained, save_like, trained_adapter

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.backend_choice import choose_backend
from samplepool.workers.cpu.capacity import loaded_bytes
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16
from samplepool.workers.cpu.weights import PackedMatrix
from samplepool.workers.model_files import open_model
from samplepool.workers.models.split import Split

TOKENS = np.random.default_rng(0).integers(3, 211, size=70).tolist()
PROMPT = {"prompt_token_ids": TOKENS}
PARAMS = SamplingParams(seed=0, max_tokens=12, logprobs=2, ignore_eos=True)


def typical_error(found, expected):
    """Over the size of the logits. The median leaves out tokens that went to another expert."""
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


# Times the error of transformers in bfloat16, which tells how much of one a model passes on.
MOST_ERROR = {None: 1, "int8": 4, "int4": 40}


@pytest.mark.parametrize("name", ["llama-biased", "gpt2", *FAMILIES])
def test_each_setting_stays_near_transformers_and_has_bits_of_its_own(name, tiny_model):
    expected = oracle_logits(tiny_model(name), TOKENS).numpy()
    with torch.no_grad():
        peer = load(tiny_model(name), torch.bfloat16)(torch.tensor([TOKENS])).logits[0]
    unit = typical_error(peer.float().numpy(), expected)
    seen = set()
    for kind, options in ARITHMETICS.items():
        most = unit * MOST_ERROR[options.get("quantization")]
        logits = LocalShards(tiny_model(name), **options).prefill(TOKENS)
        assert typical_error(logits, expected) < most, kind
        seen.add(logits.tobytes())
    assert len(seen) == len(ARITHMETICS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FASTEST)
def test_an_update_gives_the_bits_and_the_fingerprint_of_a_fresh_pool(kind, tiny_model, tmp_path):
    folder = tiny_model("qwen3_moe")
    model = retrained(folder, seed=1)
    with ThreadedPool(save_like(model, folder, tmp_path / "new"), **NARROW[kind]) as pool:
        expected = pool.generate(PROMPT, PARAMS)
    with ThreadedPool(folder, tensor_parallel_size=2, **NARROW[kind]) as pool:
        before = pool.generate(PROMPT, PARAMS)
        assert f"-{kind}-" in before[0].system_fingerprint
        pool.update_weights(model)
        assert bits(pool.generate(PROMPT, PARAMS)) == bits(expected) != bits(before)
        pool.sleep()
        pool.wake_up()
        assert bits(pool.generate(PROMPT, PARAMS)) == bits(expected)


def all_logprobs(pool, loras):
    params = [SamplingParams(lora=lora, max_tokens=0, prompt_logprobs=211) for lora in loras]
    return [
        np.array([[row[token].logprob for token in range(211)] for row in own.prompt_logprobs[1:]])
        for own in pool.generate([PROMPT] * len(loras), params)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FASTEST)
@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_moe", {}), ("qwen3", {"modules_to_save": ["lm_head"]})]
)
def test_an_adapter_follows_peft_and_keeps_its_bits_in_a_mixed_batch(
    kind, name, options, tiny_model
):
    model = trained_adapter(tiny_model(name), seed=0, **options)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1).numpy()
    with ThreadedPool(tiny_model(name), max_loras=1, **NARROW[kind]) as pool:
        [base] = all_logprobs(pool, [None])
        pool.load_lora("one", model)
        [alone] = all_logprobs(pool, ["one"])
    with ThreadedPool(
        tiny_model(name), max_loras=1, tensor_parallel_size=3, **NARROW[kind]
    ) as pool:
        pool.load_lora("one", model)
        np.testing.assert_array_equal(all_logprobs(pool, [None, "one"]), [base, alone])
    assert typical_error(alone, expected) < 0.6 * typical_error(base, expected)


def int4_bits(folder, layer):
    """The bits of each matrix of one layer, in the order of their use."""
    shards = LocalShards(folder, quantization="int4")
    model, _ = open_model(shards.spec, Split(0, 1))
    bits = {
        part: stored.product.weight_bits
        for stored, _ in shards.runners[0]._backend.weights.uses
        if isinstance(stored, PackedMatrix)
        for part in stored.parts
    }
    weights = model.log(range(layer, layer + 1)).weights
    return [bits[x] for x in weights if x in bits and x.shape[0] != model.shape.vocab_size]


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "gpt_neox", "olmo2"])
def test_int4_keeps_8_bits_for_attentions_values_however_they_are_stored(name, tiny_model):
    assert int4_bits(tiny_model(name), 0)[:4] == [4, 4, 8, 4]  # Queries, keys, values, output.


def test_int4_keeps_8_bits_for_the_early_down_projections(tiny_model):
    early, later = (int4_bits(tiny_model("llama"), layer)[4:] for layer in (0, 1))
    assert (early, later) == ([4, 4, 8], [4, 4, 4])  # Gate, up and down.


def test_the_advice_names_what_is_left_to_gain(tiny_model):
    def advice(**options):
        return LocalShards(tiny_model("llama"), **options).runners[0].info.advice

    assert "Adding quantization" in advice()
    assert "Adding quantization" not in advice(quantization="int4")
    assert "gains nothing" not in advice()
    assert ("gains nothing" in advice(compute_dtype="bfloat16")) != AVX512_BF16


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_cache_is_sized_beside_the_weights_as_they_will_be(quantization, tiny_model):
    shards = LocalShards(tiny_model("deep"), quantization=quantization)
    estimate = loaded_bytes(shards.spec, *open_model(shards.spec, Split(0, 1)))
    # Padding to whole panels adds much to so small a model.
    assert 0.7 < estimate / shards.runners[0].info.weight_bytes <= 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"quantization": "awq"}, "quantization.*'awq' is unknown; choose int8 or int4"),
        ({"compute_dtype": "float16"}, "compute_dtype.*is unknown"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype.*is unknown"),
        ({"quantization": "int8", "device": "cuda"}, "quantization.*needs backend native on cpu"),
        ({"kv_cache_dtype": "bfloat16", "backend": "vllm"}, "kv_cache_dtype.*needs backend native"),
        ({"compute_dtype": "bfloat16", "backend": "jax"}, "compute_dtype.*needs backend native"),
    ],
)
def test_what_cannot_run_is_refused_by_name(options, problem):
    with pytest.raises(InvalidParameterError, match=problem):
        PoolConfig(**options)


def test_a_model_that_only_vllm_runs_is_refused_and_not_run_in_another_arithmetic():
    with pytest.raises(InvalidParameterError, match="falcon"):
        choose_backend({"model_type": "falcon"}, PoolConfig(quantization="int8"))
