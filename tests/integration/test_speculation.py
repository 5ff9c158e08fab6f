from urllib.request import urlopen

import pytest
import user_plugins
from models import SMOL
from prometheus_client.parser import text_string_to_metric_families

from samplepool import Pool, SamplingParams

PASSAGE = "The old mill stood by the river, and every spring the water rose to its door. "
COPY = f"{PASSAGE}Nobody minded.\n\n{PASSAGE}Nobody minded.\n\nThe old"
COUNT = [{"name": "count_up", "args": {"start": 0, "fail_at": 9}}]
TOLD = {"seed": 3, "max_tokens": 40, "logprobs": 2, "prompt_logprobs": 1}
REQUESTS = [
    (COPY, {"temperature": 0}),
    (COPY, {"temperature": 0.7, "top_p": 0.9, "n": 2, "logprobs_mode": "processed_logprobs"}),
    (COPY, {"temperature": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.05}),
    (COPY, {"temperature": 0, "bad_words": ["the water"], "stop": ["s door"], "min_tokens": 3}),
    (COPY, {"temperature": 0, "stop_token_ids": [28], "return_sampling_mask": True}),
    (
        COPY,
        {
            "temperature": 0.3,
            "structured_outputs": {"regex": "[a-z ]{30}!"},
            "observers": ["row_start"],
        },
    ),
    ({"prompt_token_ids": list(range(20))}, {"logits_processors": COUNT}),
    (COPY, {"max_tokens": 0}),
]


def outcome(pool):
    prompts, fields = zip(*REQUESTS, strict=True)
    results = pool.generate(prompts, [SamplingParams(**TOLD | own) for own in fields])
    return [(result.outputs, result.prompt_logprobs, result.error) for result in results]


def draft_counts(pool):
    with urlopen(f"http://127.0.0.1:{pool.status().metrics_port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    totals = {family.name: family.samples[0].value for family in families if family.samples}
    return [totals[f"samplepool:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted")]


@pytest.fixture(scope="module")
def plain(pool):
    return outcome(pool)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 3, "kv_cache_tokens": 224, "max_num_batched_tokens": 40}],
    ids=["roomy", "preempted"],
)
def test_speculation_changes_no_token_logprob_or_error(plain, options):
    lookup = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 2}
    with Pool(
        SMOL, speculative_config=lookup, metrics_port=0, **options, **user_plugins.REGISTERED
    ) as pool:
        assert outcome(pool) == plain
        assert (pool.status().preemptions > 0) == bool(options)
        drafted, accepted = draft_counts(pool)
    assert 50 < accepted < drafted


def test_a_quantized_pool_keeps_its_bits_on_two_shards_with_a_draft_model():
    narrow = {"quantization": "int8", "kv_cache_dtype": "bfloat16", **user_plugins.REGISTERED}
    with Pool(SMOL, **narrow) as pool:
        expected = outcome(pool)
    drafts = {"model": SMOL, "quantization": "int4", "num_speculative_tokens": 3}
    drafts["max_step_tokens"] = 8  # The default depends on the CPU.
    with Pool(
        SMOL, speculative_config=drafts, tensor_parallel_size=2, metrics_port=0, **narrow
    ) as pool:
        assert outcome(pool) == expected
        drafted, accepted = draft_counts(pool)
    assert 0 < accepted < drafted
