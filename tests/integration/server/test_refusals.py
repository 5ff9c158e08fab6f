import json
import time

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import CHAT, COMPLETIONS, KEY, events, strict_json

from samplepool import SamplingParams
from samplepool.cluster.limits import MAX_BODY_BYTES, MAX_JSON_NESTING, MAX_JSON_VALUES

HELLO = [{"role": "user", "content": "a"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}, "text": "a"}
PICTURE = [{"role": "user", "content": [IMAGE]}]
VARIABLES = {f"v{number}": 1 for number in range(1025)}


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}


TOOL = {"type": "function", "function": {"name": "look_up"}}
MISTAKES = [
    ({"temperature": -1}, "temperature", "greater than"),
    ({"top_p": float("nan")}, "top_p", "finite"),
    ({"temprature": 1}, "temprature", "did you mean temperature"),
    ({"repetition_penalty": 1e-40}, "repetition_penalty", "overflow"),
    ({"seed": 10**20}, "seed", "64 bits"),
    ({"n": 1025}, "n", "1024"),
    ({"n": 1024, "prompt": ["a"] * 5}, "n", "4096"),
    ({"prompt": ["a"] * 4097}, "prompt", "4096"),
    ({"stop": ["a"] * 65}, "stop", "64"),
    ({"logprobs": 1000000}, "logprobs", "256"),
    ({"logit_bias": {"257": 1}}, "logit_bias", "outside"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [257]}, "prompt", "outside"),
    ({"prompt": ["a", "b" * 2048]}, "prompt", "index 1"),
    ({"prompt": ["a", 1]}, "prompt", "index 1"),
    ({"prompt": ["a" * 2000] * 1100}, "prompt", "tokens in all"),
    (dict.fromkeys(map(str, range(256)), 1), "body", "256 fields"),
    ({"prompt": "\ud800"}, "prompt", "surrogate"),
    ({"prompt": "a" * 10_000_000}, "prompt", "max_model_len"),
    ({"stream": "yes"}, "stream", "true or false"),
    ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
    ({"stream": True, "stream_options": {"include_usag": True}}, "stream_options", "did you mean"),
    ({"suffix": "b"}, "suffix", "not supported"),
    ({"best_of": 3}, "best_of", "not supported"),
    ({"prompt": "a" * 2000, "n": 1024, "echo": True, "logprobs": 20}, "echo", "could hold"),
    ({"n": 1024, "max_tokens": 2000, "logprobs": 20}, "max_tokens", "or stream"),
    ({"messages": []}, "messages", "at least one"),
    ({"messages": [{"role": "user", "content": "a" * 2048}]}, "messages", "max_model_len"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "'image_url' is not"),
    ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools", "each should be"),
    ({"messages": HELLO, "tools": [TOOL]}, "tools", "tool_call_parser"),
    ({"messages": HELLO, "chat_template_kwargs": VARIABLES}, "chat_template_kwargs", "1024"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "at least one tool"),
    ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    ({"messages": HELLO, "max_completion_tokens": -1}, "max_completion_tokens", "greater"),
    ({"messages": HELLO, "logprobs": True, "top_logprobs": 257}, "top_logprobs", "256"),
    ({"response_format": schema({"type": "nonsense"})}, "response_format", "nonsense"),
    ({"response_format": schema({"const": "a" * 2**18})}, "response_format", "262144"),
]


def test_a_mistake_gets_400_with_its_field_and_is_counted(tiny):
    before = tiny.metric("request_refusals_total", reason="invalid_request")
    for fields, param, cause in MISTAKES:
        path, body = (CHAT, fields) if "messages" in fields else (COMPLETIONS, {"prompt": "a"})
        response = tiny.post(path, body | fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param), error
        assert error["message"].startswith(f"{param}: ")
        assert cause in error["message"]
    assert tiny.metric("request_refusals_total", reason="invalid_request") == before + len(MISTAKES)


def test_fields_that_ask_for_nothing_are_accepted(tiny):
    idle = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": False}
    idle |= {"user": "me", "metadata": {"a": "b"}, "modalities": ["text"], "stop": None}
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 4}
    assert tiny.answer(CHAT, plain | idle)["choices"] == tiny.answer(CHAT, plain)["choices"]


def test_a_body_past_a_limit_is_refused_quickly(tiny):
    def endless():
        yield from [b" " * 2**20] * 17

    for content, status, cause in [
        (b"", 400, "not one JSON object"),
        (b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', 400, "twice"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "huge number"),
        (b"[" * MAX_BODY_BYTES, 400, f"more than {MAX_JSON_NESTING} deep"),
        (
            b'{"prompt": [' + b"[]," * 5_000_000 + b"[]]}",
            400,
            f"more than {MAX_JSON_VALUES} values",
        ),
        (b" " * (MAX_BODY_BYTES + 1), 413, f"over {MAX_BODY_BYTES} bytes"),
        (endless(), 413, f"over {MAX_BODY_BYTES} bytes"),
    ]:
        started = time.monotonic()
        response = tiny.http.post(COMPLETIONS, content=content)
        assert time.monotonic() - started < 3
        assert response.status_code == status
        assert cause in response.json()["error"]["message"]
    assert tiny.post("/tokenize", {"prompt": "a" * 2**21}).status_code == 413
    assert tiny.metric("request_refusals_total", reason="too_large") == 3


def test_only_the_probes_need_no_key(tiny):
    with httpx.Client(base_url=tiny.url, trust_env=False) as stranger:
        for path in ("/health", "/ready", "/metrics"):
            assert stranger.get(path).status_code == 200
        for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/v1/models", "/health/x"):
            assert stranger.post(path, json={"prompt": "a"}).status_code == 401
        for wrong in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer", b"Bearer \xe9"):
            assert stranger.get("/v1/models", headers={"Authorization": wrong}).status_code == 401
    assert tiny.metric("request_refusals_total", reason="unauthorized") == 11
    assert KEY not in tiny.log


def test_other_mistakes_have_openais_error_object_too(tiny):
    for response, status, code in [
        (tiny.post(COMPLETIONS, {"prompt": "a", "model": "another"}), 404, "model_not_found"),
        (tiny.post("/v1/embeddings", {}), 404, "not_found"),
        (tiny.http.get(COMPLETIONS), 405, "method_not_allowed"),
        (tiny.post("/detokenize", {"tokens": [257]}), 400, "invalid_request"),
        (tiny.post("/tokenize", {"messages": PICTURE}), 400, "invalid_request"),
        (
            tiny.post("/tokenize", {"prompt": "a"}, **{"X-Request-Id": b"\xe9"}),
            400,
            "invalid_request",
        ),
        (tiny.post(COMPLETIONS, {"prompt": "a", **IMPOSSIBLE}), 400, "bad_logits"),
    ]:
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)


IMPOSSIBLE = {"allowed_token_ids": [65], "bad_words_token_ids": [[65, 65]]}
WORDS = ["type", "text", "role", "user", "content", "json_schema", "json_object", "schema", "json"]
WORDS += ["regex", "choice", "grammar", "name", "args", "best", "include_usage", "65", "\ud800"]
WORDS += ["self", "tools", "return_tensors", "return_assistant_tokens_mask", "vllm", "sglang"]
TEXTS = st.sampled_from(WORDS) | st.text(max_size=5)
EXTREMES = [65, 257, 2**31, 2**63, 10**400, 1e-30, 1e-40, 1e-320, 1e38, 1e308]
NUMBERS = st.integers(-2, 3) | st.sampled_from(EXTREMES) | st.floats()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = [*SamplingParams.model_fields, "prompt", "prompt_token_ids", "messages", "tokens", "model"]
FIELDS += [
    "stream",
    "stream_options",
    "echo",
    "top_logprobs",
    "response_format",
    "tools",
    "best_of",
]
FIELDS += ["chat_template_kwargs", "add_special_tokens", "continue_final_message", "self"]
FIELDS += ["max_completion_tokens", "return_token_ids", "return_token_strs"]
VALID = st.sampled_from(
    [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 3}),
        (COMPLETIONS, {"prompt": ["a", [1]], "max_tokens": 3, "logprobs": 1, "echo": True}),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 3, "logprobs": 1, "stream": True}),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "logprobs": True}),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "stream": True}),
        ("/tokenize", {"prompt": "a"}),
        ("/tokenize", {"messages": HELLO}),
        ("/detokenize", {"tokens": [1]}),
    ]
)


def check_survives(server, path, content):
    response = server.http.post(path, content=content)
    assert response.status_code in (200, 400, 404), response.text
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    last = events(response.text)[-1] if is_stream else strict_json(response.text)
    assert "error" in last or response.status_code == 200
    assert last.get("error", {}).get("type") != "server_error", last


@settings(max_examples=1000)
@given(VALID, st.dictionaries(st.sampled_from(FIELDS), NUMBERS | VALUES, min_size=1, max_size=2))
def test_no_field_makes_the_server_fail(tiny, valid, changes):
    check_survives(tiny, valid[0], json.dumps(valid[1] | changes))


@settings(max_examples=300)
@given(VALID, st.integers(0, 80), st.integers(0, 4), st.binary(max_size=4))
def test_no_damaged_body_makes_the_server_fail(tiny, valid, at, removed, inserted):
    content = json.dumps(valid[1]).encode()
    check_survives(tiny, valid[0], content[:at] + inserted + content[at + removed :])


@pytest.fixture(autouse=True)
def _the_pool_is_unharmed(tiny):
    body = {"prompt": "a", "seed": 1}
    expected = tiny.answer(COMPLETIONS, body)["choices"]
    yield
    assert tiny.answer(COMPLETIONS, body)["choices"] == expected
    assert tiny.metric("replica_restarts_total") == 0
