"""Loops, truncation, named logprobs and the adaptive filters: in Python, over HTTP and in jobs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from admitting_pool import serving
from job_runs import responses, run_job, write_lines
from live_server import CHAT, COMPLETIONS
from threaded_pool import ThreadedPool

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.limits import MAX_UNTRUNCATED_TOKENS
from samplepool.cluster.pool import client_of
from samplepool.cluster.requests.repetition import RepetitionDetector
from samplepool.testing import make_tiny_model

LENGTH = 64
LOOPING = {
    "allowed_token_ids": [65, 66],
    "repetition_detection": {"min_pattern_size": 2, "max_pattern_size": 3, "min_count": 3},
    "max_tokens": 60,
    "seed": 1,
}
FILTERED = {"top_n_sigma": 3, "typical_p": 0.8, "epsilon_cutoff": 1e-3, "eta_cutoff": 2e-3}
FILTERED |= {"no_repeat_ngram_size": 1, "logprob_token_ids": [70, 9], "seed": 2, "max_tokens": 12}
FILTERED |= {"truncate_prompt_tokens": 5, "logprobs_mode": "processed_logprobs"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("fields"))


@pytest.fixture(scope="module")
def pool(folder):
    with ThreadedPool(folder, max_model_len=LENGTH) as pool:
        yield pool


def generate(pool, prompt="a", **fields):
    [result] = pool.generate(prompt, SamplingParams(**fields))
    return result


@pytest.mark.slow
def test_loops_are_found_where_vllm_finds_them():
    vllm = pytest.importorskip("vllm.sampling_params")
    from vllm.v1.core.sched.utils import check_sequence_repetition

    rng = np.random.default_rng(0)
    found = []
    for _ in range(200):
        most = int(rng.integers(1, 6))
        theirs = vllm.RepetitionDetectionParams(
            most, int(rng.integers(most + 1)), int(rng.integers(2, 5))
        )
        ours = SamplingParams.coerce(vllm.SamplingParams(repetition_detection=theirs))
        detector = RepetitionDetector(ours.repetition_detection)
        tokens = rng.integers(2, size=40).tolist()
        for length, token in enumerate(tokens, 1):
            found.append(detector.add(token))
            assert found[-1] == check_sequence_repetition(tokens[:length], theirs)
    assert 0.05 < np.mean(found) < 0.95


def test_a_loop_ends_the_output_unless_it_is_too_early_or_at_the_limit(pool):
    def ending(**fields):
        [output] = generate(pool, **LOOPING | {"allowed_token_ids": [65]} | fields).outputs
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending() == (6, "repetition", "repetition_detected")
    assert ending(min_tokens=9) == (9, "repetition", "repetition_detected")
    assert ending(max_tokens=6) == (6, "length", None)
    assert ending(repetition_detection={"max_pattern_size": 0}) == (60, "length", None)
    assert pool.metric("request_success_total", finished_reason="repetition") >= 2


def test_an_output_that_ends_in_a_loop_is_continued_and_verified(pool):
    result = generate(pool, **LOOPING)
    [output] = result.outputs
    assert output.finish_reason == "repetition"
    given = {"prompt_token_ids": result.prompt_token_ids, "output_token_ids": output.token_ids[:-2]}
    [again] = generate(pool, given, **LOOPING).outputs
    assert (again.token_ids, again.finish_reason) == (output.token_ids, "repetition")

    at_limit = generate(pool, **LOOPING | {"max_tokens": len(output.token_ids)})
    forged = [
        replace(result, outputs=[replace(output, finish_reason=reason)])
        for reason in ("stop", "length")
    ]
    forged.append(replace(at_limit, outputs=[output]))
    verdicts = pool.verify([result, at_limit, *forged])
    assert [verdict.ok for verdict in verdicts] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1}, slice(1 - LENGTH, None)),
        ({"truncate_prompt_tokens": -1, "min_tokens": 4}, slice(4 - LENGTH, None)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 0}, slice(-LENGTH, None)),
    ],
)
def test_a_truncated_prompt_gives_what_its_kept_tokens_give(pool, fields, kept):
    text = " ".join(map(str, range(9000)))
    token_ids = client_of(pool).tokenizer.pretrained.encode(text)
    result = generate(pool, text, seed=0, **fields)
    assert (result.prompt, result.prompt_token_ids) == (None, token_ids[kept])
    whole = {"truncate_prompt_tokens": None, "seed": 0}
    plain = generate(pool, {"prompt_token_ids": token_ids[kept]}, **fields | whole)
    assert result.outputs == plain.outputs
    assert pool.verify([result])[0].ok


def test_truncation_leaves_a_short_prompt_whole_and_has_its_limits(pool):
    assert generate(pool, "abc", truncate_prompt_tokens=3).prompt == "abc"
    with pytest.raises(InvalidParameterError, match="prompt: 99 tokens leave no room"):
        generate(pool, "a" * 200, truncate_prompt_tokens=99)
    for prompt in ("a b " * 2**22, {"prompt_token_ids": [1] * (MAX_UNTRUNCATED_TOKENS + 1)}):
        with pytest.raises(InvalidParameterError, match="too many even with truncate_prompt"):
            generate(pool, prompt, truncate_prompt_tokens=3)


def test_a_named_token_outside_the_vocabulary_is_refused(pool):
    with pytest.raises(InvalidParameterError, match="logprob_token_ids: 999 is outside"):
        generate(pool, logprob_token_ids=[999])


def test_shards_chunks_and_drafts_change_no_bit(pool, folder):
    each = [SamplingParams(**fields) for fields in (FILTERED, LOOPING)]
    layout = {"tensor_parallel_size": 2, "speculative_config": {"prompt_lookup_min": 1}}
    with ThreadedPool(folder, max_model_len=LENGTH, max_num_batched_tokens=3, **layout) as other:
        split = other.generate(["abab"] * 2, each)
    whole = pool.generate(["abab"] * 2, each)
    assert [result.outputs for result in split] == [result.outputs for result in whole]


def test_python_http_and_a_job_agree(pool, tmp_path):
    prompt = "One, two, three"
    messages = [{"role": "user", "content": prompt}]
    [filtered] = generate(pool, prompt, **FILTERED).outputs
    [looping] = generate(pool, prompt, **LOOPING).outputs
    [chat] = pool.chat(messages, SamplingParams(**FILTERED))[0].outputs
    assert len(set(filtered.token_ids)) == 12
    for token_id, position in zip(filtered.token_ids, filtered.logprobs, strict=True):
        assert list(position) == list(dict.fromkeys([token_id, 70, 9]))

    by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    bodies = [
        (COMPLETIONS, {"prompt": prompt, "echo": True, **FILTERED, **by_id}),
        (COMPLETIONS, {"prompt": prompt, **LOOPING, **by_id}),
        (CHAT, {"messages": messages, "logprobs": True, **FILTERED, **by_id}),
    ]
    with serving(client_of(pool)) as client:
        served = [client.answer(*body) for body in bodies]
    lines = [{"url": url, "body": body} for url, body in bodies]
    target = tmp_path / "out.jsonl"
    run_job(pool, write_lines(tmp_path / "in.jsonl", lines), target)
    written = [line["response"]["body"] for line in responses(target.read_text())]

    def as_sent(position):
        return {f"token_id:{token}": max(own.logprob, -9999) for token, own in position.items()}

    for answers in (served, written):
        json.dumps(answers, allow_nan=False)
        first, second, third = (answer["choices"][0] for answer in answers)
        assert (first["text"], first["token_ids"]) == ("three" + filtered.text, filtered.token_ids)
        assert first["logprobs"]["top_logprobs"][5:] == list(map(as_sent, filtered.logprobs))
        assert answers[0]["usage"]["prompt_tokens"] == 5
        assert (second["token_ids"], second["finish_reason"]) == (looping.token_ids, "repetition")
        for entry, position in zip(third["logprobs"]["content"], chat.logprobs, strict=True):
            named = {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
            assert named == as_sent({token: position[token] for token in (70, 9)})
