"""Every family keeps its bits, in a whole pool whose cache is really put to work."""

import functools
import itertools
import shutil

import numpy as np
import pytest
import torch
from arithmetics import ARITHMETICS, DEFAULT_KIND, NARROW
from families import FAMILIES
from models import oracle_logits
from safetensors.torch import load_file, save_file
from threaded_pool import ThreadedPool
from trainers import bits, retrained, save_like

from samplepool import SamplingParams

STYLES = [
    {"allowed_token_ids": [3, 4, 5]},  # It repeats itself, and so has drafts of both fates.
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.3},
]
ONE_OF_EACH = pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe_text"])
POISON = 210


def requests():
    """Most prompts share a beginning, and end beyond any family's window."""
    rng = np.random.default_rng(0)
    stem = rng.integers(3, POISON, size=100).tolist()
    prompts = []
    params = []
    for index, shared in enumerate([100, 70, 100, 0, 100, 61]):
        prompts.append({"prompt_token_ids": stem[:shared] + [7 + index] * 3})
        style = STYLES[index % 3]
        params.append(
            SamplingParams(seed=index, n=2, max_tokens=40, logprobs=2, ignore_eos=True, **style)
        )
    return prompts, params


PROMPTS, PARAMS = requests()


@functools.cache
def plain(folder, kind=DEFAULT_KIND):
    """One choice at a time, with each prompt in one piece and no prefix cache."""
    options = {"max_num_seqs": 1, "enable_prefix_caching": False, **ARITHMETICS[kind]}
    with ThreadedPool(folder, **options) as pool:
        return pool.generate(PROMPTS, PARAMS)


def before_nth_step(pool, count, action):
    steps = itertools.count()
    pool.before_step = lambda replica: next(steps) == count and action(replica)


def random_options(name, rng):
    config = FAMILIES[name][2]
    most_stages = 2 if config.get("num_kv_shared_layers") else min(config["num_hidden_layers"], 3)
    return {
        "tensor_parallel_size": int(rng.integers(1, 4)),
        "pipeline_parallel_size": int(rng.integers(1, most_stages + 1)),
        "threads": int(rng.integers(1, 3)),
        "max_num_seqs": int(rng.choice([6, 9, 16])),
        "max_num_batched_tokens": int(rng.choice([23, 64, 300])),
        "max_steps_in_flight": int(rng.integers(1, 4)),
        "kv_cache_tokens": 32 * int(rng.integers(7, 10)),
        "max_model_len": 160,
        "speculative_config": {"prompt_lookup_min": 1},
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.long) for x in (1, 2, 3))])
@pytest.mark.parametrize("name", FAMILIES)
def test_no_setting_neighbour_or_kill_changes_a_bit(tiny_model, name, seed):
    assert_keeps_its_bits(tiny_model, name, seed, DEFAULT_KIND)


def narrow_cases():
    """Each arithmetic has one family, and in the long tests all of them."""
    for index, name in enumerate(FAMILIES):
        for at, kind in enumerate(NARROW):
            marks = () if index == 2 * at else pytest.mark.long
            yield pytest.param(name, kind, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), list(narrow_cases()))
def test_narrow_arithmetic_keeps_its_bits_too(tiny_model, name, kind):
    assert_keeps_its_bits(tiny_model, name, 0, kind)


def assert_keeps_its_bits(tiny_model, name, seed, kind):
    rng = np.random.default_rng([seed, *name.encode()])
    expected = plain(tiny_model(name), kind)
    with ThreadedPool(tiny_model(name), **random_options(name, rng), **ARITHMETICS[kind]) as pool:
        before_nth_step(pool, rng.integers(15, 40), lambda replica: replica.close())
        assert bits(pool.generate(PROMPTS, PARAMS)) == bits(expected)
        assert len(pool.lives) == 2
        assert pool.metric("num_preemptions_total") > 0
        assert pool.metric("prefix_cache_hits_total") >= 6 * 64
        accepted = pool.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < pool.metric("spec_decode_num_draft_tokens_total")
        # Here the outputs run as drafts, and their logprobs are compared too.
        assert all(pool.verify(expected[:3]))


@pytest.mark.slow
@ONE_OF_EACH
def test_a_full_batch_with_steps_in_flight_finds_its_prompts_in_the_cache(tiny_model, name):
    expected = bits(plain(tiny_model(name)))
    with ThreadedPool(tiny_model(name), max_steps_in_flight=3, kv_cache_tokens=4096) as pool:
        assert bits(pool.generate(PROMPTS, PARAMS)) == expected
        before = pool.metric("prefix_cache_hits_total")
        assert bits(pool.generate(PROMPTS, PARAMS)) == expected
        assert pool.metric("prefix_cache_hits_total") - before == 2 * (3 * 96 + 64 + 32)


@pytest.mark.slow
@ONE_OF_EACH
def test_nothing_in_the_cache_outlives_a_sleep_or_an_update(tiny_model, tmp_path, name):
    model = retrained(tiny_model(name), seed=1)
    updated = save_like(model, tiny_model(name), tmp_path / "model")
    with ThreadedPool(tiny_model(name)) as pool:
        for _ in range(2):
            assert bits(pool.generate(PROMPTS, PARAMS)) == bits(plain(tiny_model(name)))
            pool.sleep()
            pool.wake_up()
        pool.generate(PROMPTS, PARAMS)
        pool.update_weights(updated)
        assert bits(pool.generate(PROMPTS, PARAMS)) == bits(plain(updated))


@pytest.mark.slow
@ONE_OF_EACH
def test_nan_in_recycled_blocks_and_states_reaches_no_other_row(tiny_model, tmp_path, name):
    folder = shutil.copytree(tiny_model(name), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    [embedding] = (tensor for key, tensor in tensors.items() if "embed_tokens" in key)
    embedding[POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    poisoned = [{"prompt_token_ids": [POISON] * 150}] * 3
    with ThreadedPool(folder, kv_cache_tokens=320, max_model_len=160) as pool:
        results = pool.generate([*poisoned, PROMPTS[0]], PARAMS[0])
    assert [bool(result.error) for result in results] == [True, True, True, False]
    assert bits(results[3:]) == bits(plain(tiny_model(name))[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text"])
def test_a_row_that_outgrows_the_small_pools_has_transformers_logprobs(tiny_model, name):
    params = SamplingParams(seed=0, max_tokens=150, logprobs=0, ignore_eos=True)
    prompt = PROMPTS[0]["prompt_token_ids"]
    with ThreadedPool(tiny_model(name), max_num_seqs=1, max_num_batched_tokens=16) as pool:
        limits = pool.living[0].limits
        [output] = pool.generate(PROMPTS[0], params)[0].outputs
    assert 0 < limits.num_window_blocks + limits.num_states < 8  # The row fills 8 blocks.
    logits = oracle_logits(tiny_model(name), prompt + output.token_ids)[len(prompt) - 1 : -1]
    expected = logits.log_softmax(1)[range(150), output.token_ids]
    found = [
        own[token].logprob for own, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
