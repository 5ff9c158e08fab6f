"""Output that comes with a request: going on from it, scoring it and verifying it."""

import math
from dataclasses import replace

import numpy as np
import pytest
from threaded_pool import ThreadedPool
from trainers import retrained

from samplepool import InvalidParameterError, SamplingParams
from samplepool.testing import make_tiny_model

STYLES = [
    {},
    {"temperature": 0, "logprobs": 2},
    {"top_p": 0.8, "repetition_penalty": 1.3, "logprobs": 1, "logprobs_mode": "processed_logprobs"},
    {"temperature": 0.6, "logprobs": 0, "logprobs_mode": "temperature_logprobs", "min_tokens": 9},
    {"frequency_penalty": 1, "top_k": 30, "return_sampling_mask": True, "stop": ["ab", "e"]},
    {"allowed_token_ids": list(range(100, 110)), "stop": ["ee"], "stop_token_ids": [104]},
    {"structured_outputs": {"regex": "[a-zé ]{12,30}"}, "logprobs": 0},
]
LAYOUTS = [
    {},
    {"tensor_parallel_size": 2, "max_num_batched_tokens": 11, "kv_cache_tokens": 256},
    {"pipeline_parallel_size": 2, "speculative_config": {"prompt_lookup_min": 1}},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("given"))


@pytest.fixture(scope="module", params=LAYOUTS, ids=["plain", "starved", "pipeline"])
def any_pool(folder, request):
    with ThreadedPool(folder, max_model_len=256, **request.param) as pool:
        yield pool


@pytest.fixture(scope="module")
def pool(folder):
    with ThreadedPool(folder, max_model_len=256) as pool:
        yield pool


@pytest.fixture(scope="module")
def results(pool):
    each = [SamplingParams(seed=n, n=2, max_tokens=40, **style) for n, style in enumerate(STYLES)]
    results = pool.generate([f"prompt {'x' * 9 * n}" for n in range(len(STYLES))], each)
    assert {x.finish_reason for result in results for x in result.outputs} == {"stop", "length"}
    return results


def given(result, output, count=None):
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "output_token_ids": output.token_ids[:count],
        "choice": output.index,
    }


def with_output(result, **changes):
    return replace(result, outputs=[result.outputs[0], replace(result.outputs[1], **changes)])


def test_going_on_from_any_token_is_as_if_it_had_never_stopped(any_pool, results):
    rng = np.random.default_rng(0)
    cases = [
        (result, output, count)
        for result in results
        for output in result.outputs
        for count in (0, 1, rng.integers(len(output.token_ids)), len(output.token_ids))
    ]
    found = any_pool.generate([given(*case) for case in cases], [x.params for x, *_ in cases])
    assert [result.outputs for result in found] == [[output] for _, output, _ in cases]


def test_a_stream_goes_on_too_and_brings_the_whole_output(pool, results):
    result, output = results[0], results[0].outputs[0]
    prompt = {"prompt": result.prompt, "output_token_ids": np.array(output.token_ids[:7])}
    chunks = [x for chunk in pool.stream(prompt, result.params) for x in chunk.outputs]
    assert "".join(x.text for x in chunks if x.index == 0) == output.text
    assert [x for chunk in chunks if chunk.index for x in chunk.token_ids][:7] == output.token_ids[
        :7
    ]
    assert chunks[-1].weight_versions == [(7, None)]


def test_a_score_has_the_bits_that_sampling_reported(any_pool, results):
    reported = [(x, output) for x in results for output in x.outputs if output.logprobs]
    each = [x.params.model_copy(update={"seed": 99, "max_tokens": 10}) for x, _ in reported]
    scores = any_pool.score([given(*pair) for pair in reported], each)
    assert [x.outputs[0].logprobs for x in scores] == [output.logprobs for _, output in reported]


def test_a_score_takes_few_steps_ignores_stops_and_gives_an_excluded_token_no_chance(pool):
    tokens = [104, *pool._client._model.end_token_ids, *range(100, 200)]
    prompt = {"prompt": "a", "output_token_ids": tokens}
    steps = pool.metric("step_time_seconds_count", phase="forward")
    [raw] = pool.score(prompt, SamplingParams(stop="e", stop_token_ids=[104]))
    assert pool.metric("step_time_seconds_count", phase="forward") - steps == 1
    assert raw.outputs[0].token_ids == tokens
    [as_prompt] = pool.generate(
        {"prompt_token_ids": raw.prompt_token_ids + tokens}, SamplingParams(max_tokens=0)
    )
    assert raw.outputs[0].logprobs == as_prompt.prompt_logprobs[-len(tokens) :]
    [narrow] = pool.score(prompt, SamplingParams(top_k=1, logprobs_mode="processed_logprobs"))
    assert narrow.outputs[0].cumulative_logprob == -math.inf
    assert pool.score({"prompt": "a", "output_token_ids": []})[0].outputs[0].logprobs == []


def test_honest_results_pass(any_pool, results):
    reports = any_pool.verify(results)
    assert [(report.ok, report.first_mismatch) for report in reports] == [(True, None)] * len(
        STYLES
    )
    lengths = [sum(len(output.token_ids) for output in result.outputs) for result in results]
    assert [report.checked_tokens for report in reports] == lengths


def test_one_changed_token_is_found_wherever_it_is(any_pool, results):
    forged, indices = [], []
    for result in results:
        tokens = result.outputs[1].token_ids
        for index in {0, len(tokens) // 2, len(tokens) - 1}:
            for other in ((tokens[index] + 1) % 200, 10**6):
                changed = [*tokens[:index], other, *tokens[index + 1 :]]
                forged.append(with_output(result, token_ids=changed))
                indices.append(index)
    reports = any_pool.verify(forged)
    assert [(x.ok, x.choice, x.first_mismatch) for x in reports] == [(False, 1, i) for i in indices]


def test_a_wrong_seed_end_or_text_is_found_and_an_abort_is_not_held_against_it(pool):
    [result] = pool.generate("a", SamplingParams(seed=0, n=2, max_tokens=40, ignore_eos=True))
    tokens = result.outputs[1].token_ids
    [stopped] = pool.generate(
        "a", result.params.model_copy(update={"stop_token_ids": [tokens[20]]})
    )
    alone = result.params.model_copy(update={"n": 1})
    longer = pool.generate(result.prompt, result.params.model_copy(update={"max_tokens": 41}))[0]
    cases = [
        (replace(result, seed=7, params=result.params.model_copy(update={"seed": 7})), "draws"),
        (replace(result, seed=7), "its seed"),
        (replace(result, prompt_token_ids=[5, 6]), "this pool draws"),
        (with_output(result, token_ids=tokens[:9]), "ends after 9 tokens"),
        (with_output(result, token_ids=[], finish_reason="stop"), "ends after 0 tokens"),
        (with_output(result, finish_reason="stop"), "ends after 40 tokens"),
        (replace(longer, params=result.params), "its request allows 40"),
        (with_output(stopped, token_ids=[*stopped.outputs[1].token_ids, 100]), "stops before"),
        (with_output(result, finish_reason="abort", text="forged"), "its text"),
        (with_output(result, finish_reason="eos"), "no output ends with 'eos'"),
        (replace(result, outputs=[]), "has the choices []"),
        (replace(result, outputs=[result.outputs[1]] * 2), "has the choices [1, 1]"),
        (replace(result, outputs=result.outputs[1:], params=alone), "its n is 1"),
        (with_output(stopped, finish_reason="length"), "where this pool stops"),
        (with_output(result, text=f" {result.outputs[1].text}"), "its text"),
    ]
    for report, (_, reason) in zip(pool.verify(x for x, _ in cases), cases, strict=True):
        assert not report
        assert reason in report.reason
    [short] = pool.generate("a", result.params.model_copy(update={"max_tokens": 9}))
    aborted = replace(short.outputs[1], finish_reason="abort")
    assert pool.verify(replace(result, outputs=[result.outputs[0], aborted]))[0].ok


def test_wrong_weights_are_found(folder, results):
    with ThreadedPool(folder, max_model_len=256) as other:
        other.update_weights(retrained(folder, 1))
        reports = other.verify(results[:4])
    assert not any(reports)
    assert "its fingerprint is" in reports[0].reason


@pytest.mark.parametrize(
    ("extra", "fields", "message"),
    [
        ({"output_token_ids": [5] * 17}, {}, "17 tokens are more than max_tokens"),
        ({"output_token_ids": [5] * 10**6}, {"max_tokens": None}, "that max_model_len leaves"),
        ({"output_token_ids": [10**6]}, {}, "output_token_ids"),
        ({"output_token_ids": "abc"}, {}, "output_token_ids"),
        ({"output_token_ids": None}, {}, "output_token_ids"),
        ({"output_token_ids": [5, 6, 7]}, {"stop_token_ids": [6]}, "past a stop, .* index 1"),
        ({"output_token_ids": [5], "choice": 1}, {}, "choice"),
        ({"output_token_ids": [5], "outputs": 1}, {}, "prompt"),
    ],
)
def test_bad_output_is_refused(pool, extra, fields, message):
    with pytest.raises(InvalidParameterError, match=message):
        pool.generate({"prompt": "a", **extra}, SamplingParams(**fields))


def test_score_and_verify_refuse_what_is_not_theirs(pool):
    for prompts in (["text"], None):
        with pytest.raises(InvalidParameterError, match='should have "output_token_ids"'):
            pool.score(prompts)
    with pytest.raises(InvalidParameterError, match="should be whole results"):
        pool.verify(list(pool.stream("a", SamplingParams(ignore_eos=True))))
