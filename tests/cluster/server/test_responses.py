"""/v1/responses on the real server and a real pool, with no Ray."""

import json

import openai
import pydantic
import pytest
import scripted_outputs
import server_plugins
from admitting_pool import serving
from job_runs import responses, run_job, write_lines
from live_server import CHAT, KEY, NAME
from response_streams import RESPONSES, checked, events_of, joined, timeless
from scripted_outputs import CALL, THOUGHT
from threaded_pool import ThreadedPool

from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.verify.verifier import Verifier
from samplepool.cluster.pool import client_of
from samplepool.cluster.server.isolation.admission_threads import _grammar_key
from samplepool.testing import make_tiny_model

CITY = {"type": "string", "enum": ["Paris", "Oslo"]}
PLACE = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "parameters": PLACE | {"additionalProperties": False}}
TOOL = {"type": "function", **FUNCTION}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
EVERYTHING = f"<think>Hm…</think>\n\nOne moment.\n{CALL % 'Paris'}\n{CALL % 'Oslo'}"


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    processors = {name: getattr(scripted_outputs, name) for name in ("say", "forecaster")}
    processors |= {name: getattr(server_plugins, name) for name in ("fail", "slow")}
    with ThreadedPool(
        make_tiny_model(tmp_path_factory.mktemp("tiny")),
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        logits_processors=processors,
        kv_cache_tokens=4096,
    ) as pool:
        yield pool


@pytest.fixture(scope="module")
def server(pool):
    with serving(client_of(pool)) as client:
        yield client


@pytest.fixture
def theirs(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def saying(text):
    return {"logits_processors": [{"name": "say", "args": {"text": text}}]}


def both_ways(server, body):
    body = {"input": [QUESTION], "seed": 3, **body}
    whole = checked(server.answer(RESPONSES, body))
    streamed = joined(events_of(server.post(RESPONSES, body | {"stream": True}).text))
    assert timeless(streamed) == timeless(whole)
    return whole


def test_a_response_has_the_tokens_and_the_bits_of_the_same_chat(server):
    shared = {"seed": 3, "top_k": 9, "top_logprobs": 2, "return_token_ids": True, "min_tokens": 300}
    shared["prompt_logprobs"] = 0
    response = both_ways(server, {"instructions": "Be brief.", "max_output_tokens": 300, **shared})
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    chat = server.answer(
        CHAT, {"messages": messages, "max_tokens": 300, "logprobs": True, **shared}
    )
    [choice] = chat["choices"]
    [part] = response["output"][0]["content"]
    assert part["text"] == choice["message"]["content"]
    assert part["logprobs"] == choice["logprobs"]["content"]
    assert response["token_logprobs"] == [entry["logprob"] for entry in part["logprobs"]]
    assert response["token_ids"] == choice["token_ids"]
    for name in ("seed", "system_fingerprint", "prompt_token_ids", "prompt_logprobs"):
        assert response[name] == chat[name]
    assert response["usage"]["total_tokens"] == chat["usage"]["total_tokens"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert server.answer(RESPONSES, {"input": [QUESTION], "max_output_tokens": 1})["seed"] != 3


def test_reasoning_text_and_calls_are_items_of_their_own(server):
    response = both_ways(server, {"tools": [TOOL], "top_logprobs": 1, **saying(EVERYTHING)})
    reasoning, message, *calls = response["output"]
    assert reasoning["content"][0]["text"] == "Hm…"
    assert message["content"][0]["text"].strip() == "One moment."
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Paris", "Oslo"]
    assert (response["status"], response["tools"]) == ("completed", [TOOL])
    usage = response["usage"]
    reasoning_tokens = usage["output_tokens_details"]["reasoning_tokens"]
    assert 0 < reasoning_tokens == usage["output_tokens"] - len(message["content"][0]["logprobs"])
    assert usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_an_output_cut_off_anywhere_is_the_same_whole_and_streamed(server):
    text = f"<think>Hm</think>\n\nOk\n{CALL % 'Oslo'}"
    for limit in [*range(1, 26, 2), len(text) - 1, len(text)]:
        body = {"tools": [TOOL], "top_logprobs": 1, "max_output_tokens": limit, **saying(text)}
        assert both_ways(server, body)["status"] == "incomplete"


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "get_weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [TOOL]},
    ],
)
def test_a_required_call_is_valid_even_from_random_weights(server, choice):
    body = {"tools": [TOOL], "tool_choice": choice, "parallel_tool_calls": False}
    response = both_ways(server, body | {"thinking_token_budget": 4, "max_output_tokens": 300})
    [call] = [item for item in response["output"] if item["type"] == "function_call"]
    assert json.loads(call["arguments"])["city"] in CITY["enum"]


def test_openais_client_parses_a_schema_that_follows_reasoning(theirs):
    class Verdict(pydantic.BaseModel):
        is_foggy: bool

    script = saying('<think>Hm</think>{"is_foggy":true}')
    request = {"model": NAME, "input": "Fog?", "text_format": Verdict, "extra_body": script}
    with theirs.responses.stream(**request) as stream:
        for response in (theirs.responses.parse(**request), stream.get_final_response()):
            assert response.output_parsed == Verdict(is_foggy=True)
            assert response.output[0].content[0].text == "Hm"
    request["extra_body"] = {"seed": 1, "thinking_token_budget": 4}  # No script, only the grammar.
    assert isinstance(theirs.responses.parse(**request).output_parsed, Verdict)


def test_a_conversation_has_the_same_prompts_as_over_chat_completions(server):
    shared = {"seed": 1, "logits_processors": ["forecaster"], "return_token_ids": True}
    first = both_ways(server, {"tools": [TOOL], **shared})
    reasoning, call = first["output"]
    assert reasoning["content"][0]["text"] == THOUGHT
    result = {
        "type": "function_call_output",
        "call_id": call["call_id"],
        "output": "It is 9 degrees.",
    }
    second = both_ways(
        server, {"input": [QUESTION, *first["output"], result], "tools": [TOOL], **shared}
    )
    assert second["output"][1]["content"][0]["text"] == "It is 9 degrees."
    assert second["output"][0]["id"] != reasoning["id"]

    shared["tools"] = [{"type": "function", "function": FUNCTION}]
    turn = server.answer(CHAT, {"messages": [QUESTION], **shared})["choices"][0]["message"]
    assert turn["tool_calls"][0]["id"] == call["call_id"]
    result = {"role": "tool", "tool_call_id": call["call_id"], "content": "It is 9 degrees."}
    chat = server.answer(CHAT, {"messages": [QUESTION, turn, result], **shared})
    assert chat["prompt_token_ids"] == second["prompt_token_ids"]


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input": "a" * 3000}, "input", "context_length_exceeded"),
        ({"max_output_tokens": -1}, "max_output_tokens", "invalid_request"),
        ({"max_tokens": -1}, "max_tokens", "invalid_request"),
        ({"top_logprobs": 999}, "top_logprobs", "invalid_request"),
        ({"reasoning": {"effort": "most"}}, "reasoning.effort", "invalid_request"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "invalid_request"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "?"}}}},
            "text.format",
            "invalid_request",
        ),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "invalid_request"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "invalid_request"),
        ({"temprature": 1}, "temprature", "invalid_request"),
        ({"model": "other"}, "model", "model_not_found"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_written_and_is_counted(server, fields, param, code):
    before = server.metric("request_refusals_total", reason="invalid_request")
    error = server.post(RESPONSES, {"input": "a", "stream": True, **fields}).json()["error"]
    assert (error["param"], error["code"]) == (param, code)
    assert server.metric("request_refusals_total", reason="invalid_request") == before + 1


def test_input_is_counted_as_it_would_run_and_even_if_it_is_too_long(theirs):
    request = {"model": NAME, "instructions": "Be brief.", "tools": [TOOL]}
    usage = theirs.responses.create(**request, input="a", max_output_tokens=1).usage
    count = theirs.responses.input_tokens.count
    assert count(**request, input="a").input_tokens == usage.input_tokens
    assert count(**request, input="a" * 3001).input_tokens == usage.input_tokens + 3000
    assert count(**request, input="a", extra_body={"truncate_prompt_tokens": 3}).input_tokens == 3
    for name in ("previous_response_id", "personality"):
        with pytest.raises(openai.BadRequestError, match=name):
            count(**request, input="a", **{name: "friendly"})


def test_the_clients_own_text_is_repeated_as_it_came(server):
    odd = "a\n\ndata: b\u2028\ud800"
    response = both_ways(server, {"metadata": {odd: odd}, "max_output_tokens": 1})
    assert response["metadata"] == {odd: odd}


def test_it_needs_the_key_and_says_why_no_response_can_be_fetched(theirs):
    with pytest.raises(openai.AuthenticationError):
        theirs.with_options(api_key="wrong").responses.create(model=NAME, input="a")
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        theirs.responses.retrieve("resp_1")
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        theirs.conversations.create()


def test_a_stream_is_held_to_the_size_of_a_whole_answer(server, monkeypatch):
    monkeypatch.setattr("samplepool.cluster.limits.MAX_ANSWER_VALUES", 100)
    body = {"input": "a", "stream": True, "top_logprobs": 10, "max_output_tokens": 10}
    error = server.post(RESPONSES, body).json()["error"]
    assert error["param"] == "max_output_tokens"
    assert "stream" not in error["message"]


def test_a_schema_is_checked_on_the_threads_for_grammars():
    keys = [
        _grammar_key({"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}})
        for schema in (PLACE, CITY)
    ]
    keys.append(_grammar_key({"input": "a", "tools": [TOOL | {"strict": True}]}))
    assert len(set(keys) - {None}) == 3
    assert _grammar_key({"input": "a", "text": {"format": {"type": "text"}}}) is None


def test_a_failure_ends_a_stream_with_its_error(server, theirs):
    script = {"logits_processors": ["fail"], "min_tokens": 9}
    assert server.post(RESPONSES, {"input": "a", **script}).status_code == 500
    *_, error, last = events_of(
        server.post(RESPONSES, {"input": "a", "stream": True, **script}).text
    )
    assert (error["code"], last["response"]["status"]) == ("plugin_failed", "failed")
    with pytest.raises(openai.APIError, match="as asked"):
        list(theirs.responses.create(model=NAME, input="a", stream=True, extra_body=script))


def test_a_client_that_leaves_has_its_request_aborted(server, theirs):
    before = server.metric("request_success_total", finished_reason="abort")
    endless = {"logits_processors": ["slow"], "ignore_eos": True}
    with theirs.responses.create(model=NAME, input="a", stream=True, extra_body=endless) as stream:
        next(stream)
    server.wait_until_idle(10)
    assert server.metric("request_success_total", finished_reason="abort") == before + 1


def test_a_job_gives_the_servers_response_and_can_be_verified(pool, server, tmp_path):
    body = {
        "input": [QUESTION],
        "tools": [TOOL],
        "seed": 3,
        "top_logprobs": 1,
        **saying(EVERYTHING),
    }
    bodies = [body, {"input": "a" * 3000}, {"input": "a", "prompt": {"id": "pmpt_1"}}]
    source = write_lines(tmp_path / "in.jsonl", [{"url": RESPONSES, "body": x} for x in bodies])
    target = tmp_path / "out.jsonl"
    run_job(pool, source, target, {"n": 2})
    good, *bad = responses(target.read_text())
    assert [line["error"]["param"] for line in bad] == ["input", "prompt"]
    served = server.answer(RESPONSES, body | {"return_token_ids": True})
    del served["prompt_token_ids"]
    assert timeless(checked(good["response"]["body"])) | {"model": NAME} == timeless(served)

    def findings():
        with Verifier(InputSpec(str(source)), str(target), {}) as verifier:
            return [finding.reason for finding in verifier.run(client_of(pool)) if finding]

    assert findings() == []
    target.write_text(target.read_text().replace("One moment", "Two moments"))
    [finding] = findings()
    assert finding.startswith("output[1].content[0].text is ")
