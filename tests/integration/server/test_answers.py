from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from job_runs import responses, run_job, write_lines
from live_server import CHAT, COMPLETIONS, events, join, timeless
from processes import wait_until

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.cluster.pool import client_of
from samplepool.cluster.requests import admission
from samplepool.cluster.server.service import Service

HELLO = [{"role": "user", "content": "Héllo 🐝"}]
SAMPLING = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "presence_penalty": 0.5, "n": 2}
SAMPLING |= {"logit_bias": {"70": 2}, "bad_words": ["k"], "stop": ["T"], "max_tokens": 24}


def token_ids(body):
    return [choice["token_ids"] for choice in body["choices"]]


@pytest.fixture(scope="module")
def pool(model):
    with Pool(model, seed=5) as pool:
        yield pool


def test_a_default_that_does_not_suit_the_model_keeps_a_server_from_opening(pool):
    with pytest.raises(InvalidParameterError, match="stop_token_ids: 999 is outside"):
        Service("name", {"stop_token_ids": [999]}).open(client_of(pool))


def test_a_list_of_prompts_is_checked_once_whatever_other_threads_admit(pool):
    ours, theirs, record = SamplingParams(), SamplingParams(top_k=2), client_of(pool).admit
    with (
        mock.patch.object(admission, "Controls", wraps=admission.Controls) as check,
        ThreadPoolExecutor(1) as other,
    ):
        for prompt in "abc":
            record(prompt, ours, None)
            other.submit(record, prompt, theirs, None).result()
    assert check.call_count == 2


def test_http_a_pool_and_a_job_give_the_same_tokens(tiny, pool, tmp_path):
    asked = SAMPLING | {"return_token_ids": True}
    bodies = {
        "seeded": (COMPLETIONS, {"prompt": "Café", "seed": 1, **asked}),
        "by id": (COMPLETIONS, {"prompt": "Café", **asked}),
        "chat": (CHAT, {"messages": HELLO, **asked}),
    }
    served = [tiny.answer(*body, **{"X-Request-Id": name}) for name, body in bodies.items()]
    listed = tiny.answer(COMPLETIONS, {"prompt": ["a", "a"], **asked}, **{"X-Request-Id": "x"})

    params = SamplingParams(top_p=0.95, **SAMPLING)
    results = pool.generate("Café", params.model_copy(update={"seed": 1}))
    results += pool.generate("Café", params, request_ids="by id")
    results += pool.chat(HELLO, params, request_ids="chat")
    both = pool.generate(["a", "a"], params, request_ids=["x-0", "x-1"])
    assert [token_ids(body) for body in served] == [
        [output.token_ids for output in result.outputs] for result in results
    ]
    assert token_ids(listed) == [output.token_ids for one in both for output in one.outputs]
    assert [choice["seed"] for choice in listed["choices"][::2]] == [one.seed for one in both]
    assert served[2]["prompt_token_ids"] == results[2].prompt_token_ids

    lines = [{"custom_id": name, "url": url, "body": body} for name, (url, body) in bodies.items()]
    source, target = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    run_job(pool, source, target, {"top_p": 0.95}, seed=5)
    job = [entry["response"]["body"] for entry in responses(target.read_text())]
    assert list(map(token_ids, job)) == list(map(token_ids, served))


def test_requests_without_an_id_differ_and_each_replays_from_its_seed(tiny):
    first, second = (tiny.answer(COMPLETIONS, {"prompt": "a"}) for _ in range(2))
    assert first["choices"] != second["choices"]
    assert "token_ids" not in first["choices"][0]
    again = tiny.answer(COMPLETIONS, {"prompt": "a", "seed": first["seed"]})
    assert timeless(again) == timeless(first)


def test_a_requests_field_beats_the_servers_flag(tiny):
    def mask_size(**fields):
        body = {"prompt": "a", "max_tokens": 1, "return_sampling_mask": True, **fields}
        return len(tiny.answer(COMPLETIONS, body)["choices"][0]["sampling_mask"]["token_ids"][0])

    assert mask_size(top_p=1) == 257
    assert mask_size() == mask_size(top_p=None) == mask_size(top_p=0.95) < 257


# With few tokens to draw from, stops often begin and characters are split: a, b, space, 0xC3, 0xA9.
FEW = [0, 65, 66, 221, 128, 103]
COMMON = {
    "n": st.integers(1, 3),
    "stop": st.lists(st.sampled_from(["aab", "a é", "éé", "b  "]), max_size=2),
    "allowed_token_ids": st.just(FEW),
    "ignore_eos": st.booleans(),
    "include_stop_str_in_output": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "prompt_logprobs": st.integers(0, 2),
    "return_token_ids": st.booleans(),
    "return_sampling_mask": st.booleans(),
    "observers": st.just(["best"]),
    "logprobs_mode": st.just("processed_logprobs"),
}
NEEDED = {"seed": st.integers(0, 99), "max_tokens": st.sampled_from([0, 1, 30, 60])}
PROMPTS = st.sampled_from(["a", "Café 🐝", [65, 128], ["ab", "é" * 300], [[65], [66, 128]]])
BODIES = st.fixed_dictionaries(
    {"prompt": PROMPTS, **NEEDED},
    optional={**COMMON, "echo": st.booleans(), "logprobs": st.integers(0, 3)},
) | st.fixed_dictionaries(
    {"messages": st.just(HELLO), "logprobs": st.just(True), **NEEDED},
    optional={**COMMON, "top_logprobs": st.integers(0, 3)},
)


@settings(max_examples=120)
@given(BODIES)
def test_streamed_chunks_join_to_the_whole_answer(tiny, body):
    path = CHAT if "messages" in body else COMPLETIONS
    response = tiny.post(path, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, last = events(response.text)
    assert last["choices"] == []
    assert all(chunk["usage"] is None for chunk in chunks)
    assert timeless(join([*chunks, last])) == timeless(tiny.answer(path, body))


def test_usage_comes_only_when_asked_for_and_then_can_come_with_every_chunk(tiny):
    body = {"prompt": "abc", "stream": True, "ignore_eos": True, "return_token_ids": True}
    assert not any("usage" in chunk for chunk in events(tiny.post(COMPLETIONS, body).text))
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    written = 0
    for chunk in events(tiny.post(COMPLETIONS, body).text):
        written += sum(map(len, token_ids(chunk)))
        assert list(chunk["usage"].values()) == [3, written, 3 + written, {"cached_tokens": 0}]
    assert written == 16


def test_a_message_can_be_continued(tiny):
    messages = [*HELLO, {"role": "assistant", "content": "So"}]
    body = {"messages": messages, "continue_final_message": True, "return_token_ids": True}
    ids = tiny.answer(CHAT, body | {"max_tokens": 1})["prompt_token_ids"]
    assert tiny.answer("/detokenize", {"tokens": ids})["prompt"].endswith("assistant: So")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_while_running_is_an_error_under_the_requests_id(tiny, stream):
    body = {"prompt": "a", "logits_processors": ["fail"], "ignore_eos": True, "stream": stream}
    response = tiny.post(COMPLETIONS, body, **{"X-Request-Id": f"fails-{stream}"})
    assert response.status_code == (200 if stream else 500)
    error = (events(response.text)[-1] if stream else response.json())["error"]
    assert error["code"] == "plugin_failed"
    assert "as asked" in error["message"]
    assert f"Request 'fails-{stream}' failed" in tiny.log


def test_the_request_id_comes_back_and_stays_text_in_the_log(tiny):
    name = "it's %s {0} \\n"
    response = tiny.post(COMPLETIONS, {"prompt": "a"}, **{"X-Request-Id": name})
    assert (response.headers["x-request-id"], response.json()["id"]) == (name, f"cmpl-{name}")
    tiny.post(COMPLETIONS, {"prompt": "a", "x\nFORGED \x1b[2J": 1})
    made_up = tiny.http.get("/%0AFORGED%1B").headers["x-request-id"]
    wait_until(lambda: made_up in tiny.log)
    assert f"200 id={name!r}" in tiny.log
    assert "\nFORGED" not in tiny.log
    assert "\x1b" not in tiny.log


def test_a_forwarded_address_stays_one_word_in_the_log(tiny):
    for sent, logged in [("2001:db8::1", "2001:db8::1"), (b"a\x85b \x9b2J", "a%C2%85b%20%C2%9B2J")]:
        tiny.post("/tokenize", {"prompt": "a"}, **{"X-Forwarded-For": sent})
        wait_until(lambda logged=logged: f"INFO: {logged} 'POST /tokenize'" in tiny.log, 10)
