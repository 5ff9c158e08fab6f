"""Requests become chats, and outputs become items and events, with no pool."""

import copy
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseIncludable
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from response_streams import check_events, checked, joined

from samplepool import InvalidParameterError, SamplingParams
from samplepool.cluster.openai.requests import read_request
from samplepool.cluster.openai.responses.events import ResponseEvents
from samplepool.cluster.openai.responses.output import ResponseShapes
from samplepool.cluster.openai.responses.request import as_chat
from samplepool.cluster.openai.shapes import TokenNames
from samplepool.cluster.outputs import (
    CompletionOutput,
    FunctionCall,
    Logprob,
    RequestMetrics,
    RequestOutput,
    ToolCall,
)
from samplepool.cluster.server.deltas import join_deltas

TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}}
QUESTION = {"role": "user", "content": "Why?"}


def call(call_id, name="f"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"}


def result_of(call_id, output="done"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def messages(items, **fields):
    return as_chat({"input": items, **fields})[0]["messages"]


def test_results_are_put_in_the_order_of_their_calls():
    items = [QUESTION, call("a"), call("b", "g"), result_of("b", "B"), result_of("a", "A")]
    _, turn, *results = messages(items)
    assert [x["id"] for x in turn["tool_calls"]] == ["a", "b"]
    assert [(x["name"], x["content"]) for x in results] == [("f", "A"), ("g", "B")]


def test_instructions_come_first_and_can_be_joined_with_the_inputs_own():
    system = {"role": "system", "content": "Be kind."}
    assert messages([system, QUESTION]) == [system, QUESTION]
    roles = [x["role"] for x in messages([system, QUESTION, system], instructions="Be brief.")]
    assert roles == ["system", "developer", "user", "system"]


def test_the_order_of_a_tools_keys_does_not_reach_the_prompt():
    tools = [TOOL, dict(reversed(TOOL.items())) | {"description": None, "strict": None}]
    first, second = as_chat({"input": "a", "tools": tools})[0]["tools"]
    assert json.dumps(first) == json.dumps(second)


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no prompts"),
        ({"background": True}, "background", "batch job"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "compact"),
        ({"n": 2}, "n", "one output"),
        ({"messages": []}, "messages", "use input"),
        ({"input": None}, "input", "at least one item"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "item_reference"),
        ({"input": [QUESTION, {"id": "msg_1"}]}, "input", "item_reference.*index 1"),
        ({"input": [{"type": "web_search_call"}]}, "input", "'web_search_call'"),
        ({"input": [QUESTION | {"content": [{"type": "input_image"}]}]}, "input", "'input_image'"),
        ({"input": [call("a"), result_of("a", [{"type": "input_file"}])]}, "input", "input_file"),
        ({"input": [result_of("a")]}, "input", "no earlier function_call has 'a'"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input", "role"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input", "not made by"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools", "'web_search'.*index 1"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "beside the type"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "tools", "defer_loading"),
        ({"tools": [TOOL | {"paramters": {}}]}, "tools", "did you mean parameters"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format", "schema"),
        ({"text": {"fromat": {}}}, "text.fromat", "did you mean format"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "not supported"),
        ({"include": ["everything"]}, "include", "'everything'"),
        ({"metadata": {"a": 1}}, "metadata", "strings"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, field, cause):
    with pytest.raises(InvalidParameterError, match=cause) as caught:
        as_chat({"input": "a", **fields})
    assert caught.value.field == field


@pytest.mark.parametrize("name", sorted(ResponseCreateParamsStreaming.__annotations__))
def test_no_field_of_openais_client_is_unknown(name):
    try:
        chat, _ = as_chat({"input": "a", name: "?"})
        chat.pop("stream_options", None)  # The server takes it, as it does for a chat.
        request = read_request(chat, {})
        SamplingParams(**request.fields)
    except InvalidParameterError as error:
        problem = error.problem
    else:
        problem = ""
    assert "unknown" not in problem


def test_all_that_openais_client_can_include_is_accepted():
    chat, options = as_chat({"input": "a", "include": list(ResponseIncludable.__args__)})
    assert (chat["logprobs"], options.packs_reasoning) == (True, True)


FULL = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"text": "b"}], "content": [], "encrypted_content": ""},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "c"}]},
        call("a"),
        result_of("a"),
    ],
    "tools": [TOOL | {"strict": True, "allowed_callers": ["direct"], "async": False}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}, "verbosity": "medium"},
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["message.output_text.logprobs"],
    "metadata": {"a": "b"},
    "top_logprobs": 1,
    "truncation": "disabled",
}


def paths(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in paths(value[key]))


@pytest.mark.parametrize("odd", [None, True, -1, float("nan"), "", "x", [], [[]], {}, {"a": []}])
def test_an_odd_value_anywhere_is_taken_or_refused_and_is_no_bug(odd):
    refused = 0
    for *parents, last in paths(FULL):
        body = holder = json.loads(json.dumps(FULL))
        for key in parents:
            holder = holder[key]
        holder[last] = odd
        try:
            chat, options = as_chat(body)
            read_request(chat, {})
        except InvalidParameterError:
            refused += 1
        else:
            json.dumps(options.repeated, allow_nan=False)
    assert 0 < refused < len(list(paths(FULL)))


@st.composite
def streams(draw):
    """The deltas of one choice. A token may bring no text, and text may follow a call."""
    words = st.text("aé \n\u2028", max_size=2)
    pieces = [{"reasoning": word or None} for word in draw(st.lists(words, max_size=3))]
    reasoning_tokens = len(pieces)
    calls = 0
    for word in draw(st.lists(words | st.none(), min_size=not pieces, max_size=4)):
        if word is None:
            function = FunctionCall(name="f", arguments=f'{{"a": {calls}}}')
            pieces.append(
                {"tool_calls": [ToolCall(index=calls, id=f"c{calls}", function=function)]}
            )
            calls += 1
        else:
            pieces.append({"text": word})
    deltas = [
        CompletionOutput(
            **{"index": 0, "text": "", "finish_reason": None, "stop_reason": None} | piece,
            token_ids=[token],
            logprobs=[{token: Logprob(-token / 4, 1, None)}],
            num_reasoning_tokens=min(token + 1, reasoning_tokens),
        )
        for token, piece in enumerate(pieces)
    ]
    reason = draw(st.sampled_from(["tool_calls" if calls else "stop", "length", "abort"]))
    deltas[-1] = replace(deltas[-1], finish_reason=reason)
    cuts = [0, *sorted(draw(st.sets(st.integers(1, len(deltas)))) | {len(deltas)})]
    return [join_deltas(deltas[start:end]) for start, end in pairwise(cuts)]


def answer(deltas):
    """The whole response, and its events."""
    params = SamplingParams(seed=1, logprobs=0)
    shapes = ResponseShapes(
        request_id="a",
        model="m",
        arrival_time=1.0,
        seed=1,
        prompt_token_ids=[1],
        params=params,
        options=as_chat(FULL)[1],
        names=TokenNames(None, as_ids=True),
    )
    metrics = RequestMetrics(1.0, None, None, None)
    result = RequestOutput("a", None, [1], [join_deltas(deltas)], True, params, 1, "fp", metrics)
    writer = ResponseEvents(shapes)
    events = [event for delta in deltas for event in writer.add(delta)]
    return shapes.whole(result), [*events, *writer.finish(result)]


@settings(max_examples=150)
@given(streams())
def test_events_join_to_the_whole_response_wherever_the_output_is_cut(deltas):
    whole, events = answer(deltas)
    assert joined(check_events(events)) == checked(whole)
    assert len({item["id"] for item in whole["output"]}) == len(whole["output"]) > 0


@given(streams(), st.sampled_from(["content", "encrypted_content"]))
def test_items_that_are_sent_back_are_the_turn_that_the_model_wrote(deltas, dropped):
    output = join_deltas(deltas)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FULL, "include", ["reasoning.encrypted_content"])
        items = copy.deepcopy(answer(deltas)[0]["output"])
    if output.reasoning:
        del items[0][dropped]
    _, turn = messages([QUESTION, *items])
    assert (turn.get("content", ""), turn.get("reasoning")) == (output.text, output.reasoning)
    calls = [(x["id"], x["function"]["arguments"]) for x in turn.get("tool_calls", [])]
    assert calls == [(x.id, x.arguments) for x in output.tool_calls]


def test_reasoning_that_follows_text_is_a_second_item_and_the_same_turn():
    blank = CompletionOutput(0, "", [1], None, None)
    deltas = [replace(blank, reasoning="a"), replace(blank, text="b")]
    whole, events = answer([*deltas, replace(blank, reasoning="c", finish_reason="stop")])
    items = joined(check_events(events))["output"]
    assert [item["type"] for item in items] == ["reasoning", "message", "reasoning"]
    assert messages(items) == messages(whole["output"])
