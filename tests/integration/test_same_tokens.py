"""Same request, same tokens: real models on real Ray actors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import GPT2, SMOL, TINY, oracle_greedy, tokenizer

from samplepool import Pool, SamplingParams

pytestmark = pytest.mark.usefixtures("pool")

PROMPTS = [
    "Hello, my name is",
    "def fibonacci(n):",
    "The river rose in the night. " * 9 + "By dawn",
]
SEEDED = SamplingParams(
    temperature=1.2,
    top_p=0.95,
    frequency_penalty=0.3,
    seed=7,
    max_tokens=70,
    ignore_eos=True,
    logprobs=2,
)


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


def scored(results):
    """Each token with its logprobs, which have to keep their bits too."""
    outputs = [output for result in results for output in result.outputs]
    return [list(zip(output.token_ids, output.logprobs, strict=True)) for output in outputs]


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_greedy_equals_transformers_and_seeded_is_the_same_at_1_2_and_3_shards(model):
    seeded, fingerprints = [], set()
    for shards in (1, 2, 3):
        with Pool(model, tensor_parallel_size=shards, max_num_batched_tokens=48) as pool:
            for penalty in (1.0, 1.3):
                params = SamplingParams(temperature=0, repetition_penalty=penalty, max_tokens=32)
                prompts = [tuple(tokenizer(model).encode(prompt)) for prompt in PROMPTS]
                expected = [oracle_greedy(model, prompt, 32, penalty) for prompt in prompts]
                assert tokens(pool.generate(PROMPTS, params)) == expected
            results = pool.generate(PROMPTS, SEEDED)
            seeded.append(scored(results))
            fingerprints.add(results[0].system_fingerprint)
    assert seeded[0] == seeded[1] == seeded[2]
    assert len(fingerprints) == 1


def test_the_other_architectures_decode_as_transformers_does(tiny_model):
    prompt, fingerprints = tuple(range(3, 60)), set()
    names = [name for name in TINY if name in ("llama3", "mistral", "qwen2", "qwen3")]
    for name in names:
        with Pool(tiny_model(name), tensor_parallel_size=2) as pool:
            params = SamplingParams(temperature=0, max_tokens=40)
            results = pool.generate({"prompt_token_ids": prompt}, params)
        assert tokens(results) == [oracle_greedy(tiny_model(name), prompt, 40)]
        fingerprints.add(results[0].system_fingerprint)
    assert len(fingerprints) == 4


@pytest.fixture(scope="module")
def alone(pool):
    return scored(pool.generate(PROMPTS[2], SEEDED))


def neighbours(count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        params = SamplingParams(top_k=rng.choice([0, 1, 20]), max_tokens=rng.integers(2, 30))
        yield {"prompt_token_ids": rng.integers(49152, size=rng.integers(1, 30))}, params


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_changing_batch_of_32_changes_nothing(alone, in_flight):
    options = {"max_num_seqs": 32, "max_steps_in_flight": in_flight, "enable_prefix_caching": False}
    with Pool(SMOL, **options) as pool, ThreadPoolExecutor(1) as thread:
        chunks, sizes = [], set()
        for chunk in pool.stream(PROMPTS[2], SEEDED):
            if not chunks:
                crowd = thread.submit(pool.generate, *zip(*neighbours(90, in_flight), strict=True))
            chunks += scored([chunk])[0]
            sizes.add(pool.status().running)
        assert not any(result.error for result in crowd.result())
    assert max(sizes) >= 32
    assert len(sizes) > 3
    assert [chunks] == alone


@pytest.mark.parametrize(("in_flight", "caching"), [(1, False), (2, False), (2, True)])
def test_preemption_changes_nothing(alone, in_flight, caching):
    options = {"max_steps_in_flight": in_flight, "enable_prefix_caching": caching}
    with Pool(SMOL, kv_cache_tokens=192, **options) as pool:
        # The older request outgrows the cache, and the newer one has to make room.
        results = pool.generate([PROMPTS[0], PROMPTS[2]], SEEDED)
        assert pool.status().preemptions > 0
        assert pool.status().max_model_len == 192
    assert scored(results)[1:] == alone


def test_a_warm_prefix_cache_changes_nothing(pool, alone):
    assert scored(pool.generate(PROMPTS[2], SEEDED)) == alone


def test_a_result_holds_what_replays_it(pool):
    [first, second] = pool.generate([PROMPTS[0]] * 2, SamplingParams(temperature=1.5))
    assert first.seed != second.seed
    assert tokens(pool.generate(first.prompt, first.params)) == tokens([first]) != tokens([second])


def test_a_pools_seed_gives_each_request_id_its_own_seed(tiny_model):
    prompts, runs = [{"prompt_token_ids": [3]}] * 3, []
    for ids in (["a", "b", "c"], ["c", "b", "a"]):
        with Pool(tiny_model("llama"), seed=5) as pool:
            named = {r.request_id: tokens([r]) for r in pool.generate(prompts, request_ids=ids)}
            runs.append((named, tokens(pool.generate(prompts))))
    assert runs[0] == runs[1]
    assert runs[0][0]["a"] != runs[0][0]["b"]
    assert runs[0][1][0] != runs[0][1][1]


@pytest.mark.parametrize("seed", range(3))
def test_a_real_pool_with_random_settings_gives_the_plain_bits(pool, alone, seed):
    rng = np.random.default_rng(seed)
    options = {
        "tensor_parallel_size": (3, 1, 2)[seed],
        "pipeline_parallel_size": (1, 3, 2)[seed],
        "cpus_per_shard": int(rng.integers(1, 3)),
        "max_num_batched_tokens": int(rng.integers(20, 200)),
        "kv_cache_tokens": int(rng.choice([320, 4096])),
        "enable_prefix_caching": bool(rng.integers(2)),
        "speculative_config": {"prompt_lookup_min": 1} if rng.integers(2) else None,
    }
    prompts, params = zip(*neighbours(6, seed), (PROMPTS[2], SEEDED), strict=True)
    with Pool(SMOL, **options) as drawn:
        result = drawn.generate(prompts, params)[-1]
        assert scored([result]) == alone
        text = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=SEEDED.logprobs)
        [again] = drawn.generate({"prompt_token_ids": text}, scoring)
    assert again.prompt_logprobs[len(result.prompt_token_ids) :] == result.outputs[0].logprobs


def test_choices_share_their_prompts_blocks(pool):
    prompt = {"prompt_token_ids": list(range(1000, 1330))}
    params = SamplingParams(n=8, max_tokens=12, ignore_eos=True)
    held = [pool.status().kv_blocks_in_use for _ in pool.stream(prompt, params)]
    assert max(held) == 330 // 32 + 8
