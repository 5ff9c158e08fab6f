"""A real model that both back ends run: vLLM's has to act as ours does, up to rounding."""

import re
from urllib.request import urlopen

import pytest
import user_plugins
from models import SMOL, oracle_greedy, oracle_logits, tokenizer

from samplepool import Pool, SamplingParams

STORY = "The old mill stood by the river, and every spring the water rose to its door. " * 8
PROMPTS = ["Hello, my name is", "def fibonacci(n):", STORY + "The old"]
COUNT = [{"name": "count_up", "args": {"start": 100, "fail_at": 9}}]
CONTROLS = [
    {"temperature": 1.2, "top_p": 0.9, "n": 2},
    {"top_k": 20, "frequency_penalty": 0.3, "repetition_penalty": 1.05},
    {"temperature": 0, "bad_words": ["the water"], "stop": ["s door"], "min_tokens": 3},
    {"structured_outputs": {"regex": "[a-z ]{30}!"}},
    {"top_n_sigma": 4, "typical_p": 0.8, "eta_cutoff": 0.002, "no_repeat_ngram_size": 2},
    {"logits_processors": COUNT},
]


@pytest.fixture(scope="module")
def pool():
    """Long prompts take several chunks, and drafts are on."""
    options = {"max_num_batched_tokens": 64, "kv_cache_tokens": 1024, "metrics_port": 0}
    options |= {"speculative_config": {}, **user_plugins.REGISTERED}
    with Pool(SMOL, backend="vllm", **options) as pool:
        yield pool


def metric(pool, name):
    with urlopen(f"http://127.0.0.1:{pool.status().metrics_port}/metrics") as page:
        return float(re.search(rf"^samplepool:{name}\S* (\S+)", page.read().decode(), re.M)[1])


def test_greedy_tokens_are_those_of_transformers_with_drafts_and_a_warm_cache(pool):
    expected = [oracle_greedy(SMOL, tuple(tokenizer(SMOL).encode(x)), 24) for x in PROMPTS]
    for _ in range(2):
        results = pool.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=24))
        assert [result.outputs[0].token_ids for result in results] == expected
    assert metric(pool, "spec_decode_num_accepted_tokens") > 10
    assert metric(pool, "prefix_cache_hits") == 128
    assert "-vllm0.32.0-" in results[0].system_fingerprint


def test_logprobs_of_the_prompt_and_the_output_are_those_of_transformers(pool):
    params = SamplingParams(seed=1, max_tokens=12, logprobs=3, prompt_logprobs=3, ignore_eos=True)
    [result] = pool.generate(PROMPTS[2], params)
    text = result.prompt_token_ids + result.outputs[0].token_ids
    reported = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    expected = oracle_logits(SMOL, text[:-1]).log_softmax(1)
    for token, found, row in zip(text[1:], reported, expected, strict=True):
        wanted = {x: row[x].item() for x in (token, *row.topk(3).indices.tolist())}
        assert {x: told.logprob for x, told in found.items()} == pytest.approx(wanted, abs=1e-3)


def test_seeds_controls_grammars_and_plugins_give_the_tokens_of_our_own_kernels(pool):
    def outcome(pool):
        params = [SamplingParams(seed=3, max_tokens=24, **fields) for fields in CONTROLS]
        results = pool.generate([PROMPTS[2]] * len(params), params)
        return [([x.token_ids for x in r.outputs], r.error and r.error.code) for r in results]

    with Pool(SMOL, backend="torch", **user_plugins.REGISTERED) as ours:
        expected = outcome(ours)
    assert outcome(pool) == expected
    assert [code for _, code in expected] == [None] * 5 + ["plugin_failed"]


def test_the_weights_are_counted(pool):
    assert pool.status().shards[0].weight_bytes == 134_515_008 * 4
