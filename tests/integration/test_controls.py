"""Sampling controls, logprobs and plugins through a real pool."""

import numpy as np
import psutil
import pytest
from models import GPT2, SMOL, oracle_logits, tokenizer

from samplepool import InvalidParameterError, Pool, SamplingParams

STORY = "The river rose in the night. " * 9 + "By dawn"


def one(pool, prompt, **fields):
    [result] = pool.generate(prompt, SamplingParams(**{"seed": 1, **fields}))
    return result


def test_logprobs_equal_transformers_and_scoring_the_finished_text(pool):
    result = one(pool, STORY, logprobs=3, prompt_logprobs=3, temperature=1.3, n=2, max_tokens=20)
    for output in result.outputs:
        text = result.prompt_token_ids + output.token_ids
        positions = result.prompt_logprobs + output.logprobs
        expected = oracle_logits(SMOL, text).log_softmax(-1)
        assert positions[0] is None
        for token, position, row in zip(text[1:], positions[1:], expected, strict=False):
            assert list(position) == list(dict.fromkeys([token, *row.topk(3).indices.tolist()]))
            values = [entry.logprob for entry in position.values()]
            np.testing.assert_allclose(values, row[list(position)], atol=3e-4)
            assert (
                (row > row[token] + 1e-3).sum()
                < position[token].rank
                <= (row > row[token] - 1e-3).sum()
            )
            assert position[token].decoded_token == tokenizer(SMOL).decode(token)
        chosen = [next(iter(position.values())).logprob for position in output.logprobs]
        assert output.cumulative_logprob == pytest.approx(sum(chosen))

        # The prefix cache is warm by now, and must not spare a token its score.
        scored = one(pool, {"prompt_token_ids": text}, max_tokens=0, prompt_logprobs=3)
        assert scored.prompt_logprobs == positions
        assert (scored.outputs[0].token_ids, scored.outputs[0].finish_reason) == ([], "length")


def test_a_stream_adds_up_to_the_whole_result(pool):
    params = SamplingParams(
        n=4,
        seed=7,
        top_p=0.9,
        logprobs=2,
        prompt_logprobs=0,
        return_sampling_mask=True,
        observers=["row_start"],
        stop=["."],
    )
    [whole], chunks = pool.generate(STORY, params), list(pool.stream(STORY, params))
    assert [chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs] == [
        whole.prompt_logprobs
    ]
    assert len({output.text for output in whole.outputs}) == 4
    for output in whole.outputs:
        parts = [part for chunk in chunks for part in chunk.outputs if part.index == output.index]
        assert [x for part in parts for x in part.logprobs] == output.logprobs
        assert [
            x for part in parts for x in part.sampling_mask.token_ids
        ] == output.sampling_mask.token_ids
        assert [x for part in parts for x in part.observations["row_start"]] == output.observations[
            "row_start"
        ]
        assert parts[-1].cumulative_logprob == output.cumulative_logprob
        assert len(output.logprobs) == len(output.sampling_mask.truncated) == len(output.token_ids)


@pytest.mark.usefixtures("pool")
def test_a_prompt_as_long_as_the_context_is_scored_in_bounded_memory():
    prompt = np.random.default_rng(0).integers(50_257, size=1024).tolist()
    with Pool(GPT2, max_num_seqs=4, max_num_batched_tokens=1024) as pool:
        shard = psutil.Process(pool.status().shards[0].pid)
        one(pool, {"prompt_token_ids": prompt[:-1]}, max_tokens=1)
        before = shard.memory_info().rss
        result = one(pool, {"prompt_token_ids": prompt}, max_tokens=0)
        grown = shard.memory_info().rss - before
        with pytest.raises(InvalidParameterError, match="1025 tokens do not fit"):
            one(pool, {"prompt_token_ids": [*prompt, 1]}, max_tokens=0)
        assert one(pool, {"prompt_token_ids": [5]}, max_tokens=0, n=2).prompt_logprobs == [None]
    cache = 1024 * 6 * 2 * 768 * 4  # The first run's blocks stay in the prefix cache.
    assert grown - cache < 1024 * 50_257 * 4 / 4
    expected = oracle_logits(GPT2, prompt).log_softmax(-1)[range(1023), prompt[1:]]
    ours = [
        x[token].logprob for x, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_a_stop_within_min_tokens_stays_in_the_text(pool):
    [output] = one(pool, STORY, stop=["e"], min_tokens=10, max_tokens=50).outputs
    [free] = one(pool, STORY, min_tokens=10, max_tokens=50).outputs
    protected = tokenizer(SMOL).decode(free.token_ids[:10])
    assert "e" in protected
    assert (output.text, output.stop_reason) == (
        free.text[: free.text.index("e", len(protected))],
        "e",
    )


def test_min_tokens_holds_back_the_models_end_token(pool):
    [output] = one(pool, "Hi", logit_bias={2: 100}, min_tokens=5).outputs
    assert (output.token_ids.index(2), output.finish_reason) == (5, "stop")


def test_bad_words_and_allow_lists(pool):
    prompt = "The capital of France is"
    assert "Paris" in one(pool, prompt, temperature=0).outputs[0].text
    assert "Paris" not in one(pool, prompt, temperature=0, bad_words=["Paris"]).outputs[0].text
    [output] = one(pool, prompt, allowed_token_ids=[100, 40_000], frequency_penalty=2).outputs
    assert set(output.token_ids) == {100, 40_000}


def test_a_processor_that_raises_fails_only_its_own_request(pool):
    def counting(**args):
        return SamplingParams(logits_processors=[{"name": "count_up", "args": args}], max_tokens=6)

    plain = SamplingParams(seed=1)
    params = [counting(start=100), counting(start=30_000, fail_at=3), plain, counting(start=24_573)]
    low, failed, untouched, across_shards = pool.generate(["Hi"] * 4, params)
    assert low.outputs[0].token_ids == list(range(100, 106))
    assert across_shards.outputs[0].token_ids == list(range(24_573, 24_579))
    assert untouched.outputs == pool.generate("Hi", plain)[0].outputs
    assert failed.outputs[0].token_ids == [30_000, 30_001, 30_002]
    assert (failed.error.code, failed.outputs[0].finish_reason) == ("plugin_failed", "error")
    assert "'count_up' failed: RuntimeError: as asked" in failed.error.message


def test_a_choice_that_fails_leaves_its_siblings_whole(pool):
    plain = one(pool, "Hi", n=3, ignore_eos=True)
    fussy = [{"name": "refuse", "args": {"output": plain.outputs[1].token_ids[:4]}}]
    result = one(pool, "Hi", n=3, ignore_eos=True, logits_processors=fussy)
    assert result.outputs[::2] == plain.outputs[::2]
    assert (len(result.outputs[1].token_ids), result.outputs[1].finish_reason) == (4, "error")
    assert result.error.code == "plugin_failed"


def test_an_observer_sees_the_whole_row_and_changes_nothing(pool):
    result = one(pool, "Hi", observers=["row_start"])
    assert result.outputs[0].token_ids == one(pool, "Hi").outputs[0].token_ids
    width, last, _ = result.outputs[0].observations["row_start"][0]
    expected = oracle_logits(SMOL, result.prompt_token_ids)[-1]
    assert (width, last) == (len(expected), pytest.approx(expected[-1].item(), abs=1e-3))


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {49_152: 1}},
        {"allowed_token_ids": [49_152]},
        {"bad_words_token_ids": [[1, 49_152]]},
        {"logits_processors": ["row_start"]},
        {"observers": ["missing"]},
        {"min_tokens": 8192, "max_tokens": None},
    ],
    ids=str,
)
def test_what_a_shard_could_not_apply_is_refused_first(pool, fields):
    with pytest.raises(InvalidParameterError, match=f"^{next(iter(fields))}: "):
        one(pool, "Hi", **fields)
