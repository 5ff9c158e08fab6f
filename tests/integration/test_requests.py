import asyncio
import itertools
import json
import shutil
import time

import pytest
from models import SMOL, oracle_greedy, tokenizer
from processes import wait_until
from safetensors.torch import load_file, save_file

from samplepool import InvalidParameterError, Pool, SamplingParams, StructuredOutputsParams

PROMPT = "The capital of France is"
GREEDY = SamplingParams(temperature=0, max_tokens=24)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def only(results):
    [result] = results
    [output] = result.outputs
    return output


def idle(pool):
    status = pool.status()
    return (status.running, status.waiting, status.kv_blocks_in_use) == (0, 0, 0)


def test_a_result_describes_its_request(pool):
    [result] = pool.generate(PROMPT, GREEDY, request_ids=["mine"])
    output = result.outputs[0]
    assert (result.request_id, result.prompt, result.finished) == ("mine", PROMPT, True)
    assert result.prompt_token_ids == tokenizer(SMOL).encode(PROMPT)
    assert output.text == tokenizer(SMOL).decode(output.token_ids, skip_special_tokens=True)
    assert output.text.startswith(" Paris")
    times = result.metrics
    assert 0 <= times.queue_time < times.time_to_first_token < times.latency


def test_chat_applies_the_template_and_ends_at_the_end_token(pool):
    prompt = tokenizer(SMOL).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    for result in pool.chat([QUESTION, parts], GREEDY):
        output = only([result])
        assert result.prompt_token_ids == prompt
        assert output.token_ids == oracle_greedy(SMOL, tuple(prompt), 24)
        assert (output.finish_reason, output.stop_reason, output.token_ids[-1]) == ("stop", None, 2)
        assert "Paris" in output.text
        assert "<|im_end|>" not in output.text
    past_end = GREEDY.model_copy(update={"ignore_eos": True, "skip_special_tokens": False})
    output = only(pool.chat(QUESTION, past_end))
    assert (output.finish_reason, len(output.token_ids)) == ("length", 24)
    assert "<|im_end|>" in output.text


@pytest.mark.parametrize("include", [False, True])
def test_stops_end_the_text_the_same_way_streamed_and_not(pool, include):
    whole = only(pool.generate("Once upon a time", GREEDY))
    stop = whole.text[13:22]
    token = whole.token_ids[4]
    before_token = tokenizer(SMOL).decode(whole.token_ids[: whole.token_ids.index(token) + include])
    for fields, text, reason in [
        ({"stop": ["never said", stop]}, whole.text[: 22 if include else 13], stop),
        ({"stop_token_ids": [token]}, before_token, token),
        ({"stop": whole.text[-5:] + "never said"}, whole.text, None),
    ]:
        params = GREEDY.model_copy(update={**fields, "include_stop_str_in_output": include})
        output = only(pool.generate("Once upon a time", params))
        assert (output.text, output.stop_reason) == (text, reason)
        chunks = [only([chunk]) for chunk in pool.stream("Once upon a time", params)]
        assert "".join(chunk.text for chunk in chunks) == text
        assert [token for chunk in chunks for token in chunk.token_ids] == output.token_ids


def test_four_choices_are_independent_and_reproducible_and_the_stream_ends_after_the_last(pool):
    params = SamplingParams(n=4, seed=7, temperature=1.3, stop=["."], max_tokens=20)
    [result] = pool.generate(PROMPT, params)
    chunks, texts = list(pool.stream(PROMPT, params)), [""] * 4
    for output in (output for chunk in chunks for output in chunk.outputs):
        texts[output.index] += output.text
    assert texts == [output.text for output in result.outputs]
    assert len(set(texts)) == 4
    assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert only(pool.generate(PROMPT, params.model_copy(update={"n": 1}))).text == texts[0]


def test_the_async_forms_give_the_same_results_and_cancel_cleanly(pool):
    async def streamed():
        return "".join([only([chunk]).text async for chunk in pool.stream_async(PROMPT, GREEDY)])

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.generate_async(PROMPT, ENDLESS), 0.5)
        calls = pool.generate_async(PROMPT, GREEDY), pool.chat_async(QUESTION, GREEDY), streamed()
        return await asyncio.gather(*calls)

    generated, chatted, text = asyncio.run(main())
    assert only(generated).text == text == only(pool.generate(PROMPT, GREEDY)).text
    assert only(chatted) == only(pool.chat(QUESTION, GREEDY))
    wait_until(lambda: idle(pool), 10)


def test_abort_and_an_abandoned_stream_free_everything(pool):
    stream = pool.stream(PROMPT, ENDLESS, request_id="doomed")
    next(stream)
    assert pool.abort("doomed")
    assert only(list(stream)[-1:]).finish_reason == "abort"
    assert not pool.abort("doomed")

    stream = pool.stream(PROMPT, ENDLESS)
    next(stream)
    assert not idle(pool)
    stream.close()
    wait_until(lambda: idle(pool), 10)


@pytest.mark.parametrize(
    ("field", "prompt", "params"),
    [
        ("prompt", "", None),
        ("prompt", "word " * 9000, None),
        ("prompt", "x" * 50_000_000, None),
        ("prompt", "bad \ud800", None),
        ("prompt", 5, None),
        ("prompt", {"prompt_token_ids": []}, None),
        ("prompt", {"prompt": "a", "images": 1}, None),
        ("multi_modal_data", {"prompt": "a", "multi_modal_data": 1}, None),
        ("prompt_token_ids", {"prompt_token_ids": [49152]}, None),
        ("prompt_token_ids", {"prompt_token_ids": "12"}, None),
        ("stop_token_ids", "a", SamplingParams(stop_token_ids=[49152])),
        ("params", "a", {"top_k": 3}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused_quickly_before_any_work_starts(pool, field, prompt, params):
    started = time.monotonic()
    with pytest.raises(InvalidParameterError, match=f"^{field}: .*index 1"):
        pool.generate(["fine", prompt], [ENDLESS, params])
    assert time.monotonic() - started < 5
    assert idle(pool)


def test_bad_chats_and_mismatched_lists_are_refused(pool):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}]
    for messages in ("hello", [{"content": "hi"}], [{"role": "User ", "content": "hi"}], image):
        with pytest.raises(InvalidParameterError, match=r"^messages"):
            pool.chat(messages)
    with pytest.raises(InvalidParameterError, match=r"^chat_template_kwargs"):
        pool.chat(QUESTION, chat_template_kwargs={"chat_template": "{{ 6 * 7 }}"})
    with pytest.raises(InvalidParameterError, match=r"^params"):
        pool.generate(["a", "b"], [GREEDY])


@pytest.fixture(scope="module")
def small_pool(pool, tiny_model, tmp_path_factory):
    """A model with defaults of its own, whose token 200 leads to NaN."""
    folder = shutil.copytree(tiny_model("llama3"), tmp_path_factory.mktemp("small") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    weights["lm_head.weight"][200] = 0
    save_file(weights, folder / "model.safetensors")
    defaults = {"top_k": 3, "temperature": 0.5, "max_new_tokens": 5, "eos_token_id": [2, 9]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with Pool(folder, tensor_parallel_size=2, max_num_seqs=4, max_model_len=64) as small:
        yield small


def ids(*token_ids):
    return {"prompt_token_ids": token_ids}


def test_the_models_defaults_apply_only_where_nothing_was_said(small_pool):
    absent, explicit = small_pool.generate([ids(5)] * 2, [None, SamplingParams()])
    assert (absent.params.top_k, absent.params.max_tokens, explicit.params.top_k) == (3, 5, 0)
    mixed = small_pool.sampling_params(top_k=7)
    assert (mixed.top_k, mixed.temperature) == (7, 0.5)


def test_output_ends_at_the_contexts_end(small_pool):
    for max_tokens in (None, 1000):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
        output = only(small_pool.generate(ids(*range(60)), params))
        assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_a_row_of_nan_fails_alone_and_poisons_no_later_request(small_pool, caplog):
    params = SamplingParams(seed=1, top_k=20, max_tokens=20, ignore_eos=True, n=2)
    [expected] = small_pool.generate(ids(5, 6), params)
    for _ in range(3):
        broken, fine = small_pool.generate([ids(*[200] * 40), ids(5, 6)], params)
        assert (broken.error.code, broken.error.retryable) == ("bad_logits", False)
        assert [output.finish_reason for output in broken.outputs] == ["error"] * 2
        assert (fine.error, fine.outputs) == (None, expected.outputs)
    assert "NaN" in caplog.text


def test_generate_iter_is_lazy_and_keeps_the_order(small_pool):
    counter, params = itertools.count(), SamplingParams(temperature=0, max_tokens=3)
    results = small_pool.generate_iter((ids(number % 199) for number in counter), params)
    assert [next(results).prompt_token_ids for _ in range(100)] == [[n] for n in range(100)]
    assert next(counter) <= 100 + 32
    results.close()
    wait_until(lambda: idle(small_pool), 10)


def test_generate_iter_delivers_what_came_before_a_bad_prompt(small_pool):
    results = small_pool.generate_iter(iter([ids(1), ids(3), "text", ids(4)]))
    assert [next(results).prompt_token_ids for _ in range(2)] == [[1], [3]]
    with pytest.raises(InvalidParameterError, match=r"needs a tokenizer.*index 2"):
        next(results)


def test_parameters_may_be_of_classes_that_no_worker_can_import(pool):
    class Mine(SamplingParams):
        note: str = "only here"

    class Structure(StructuredOutputsParams):
        pass

    mine = Mine(temperature=0, structured_outputs=Structure(choice=[" Paris"]))
    [result] = pool.generate(PROMPT, mine)
    assert (result.error, result.outputs[0].text, type(result.params)) == (None, " Paris", Mine)
