"""Tool calls and reasoning, through OpenAI's own client."""

import json

import openai
import pydantic
import pytest
from live_server import CHAT, KEY, NAME, Server, events, join, timeless
from tool_models import FAMILIES, QUESTION, SMALL_TOOLS, template_of, write_model

ASKED = {"model": NAME, "seed": 1, "max_tokens": 1000}


class Sum(pydantic.BaseModel):
    a: int = pydantic.Field(ge=0, le=9)
    b: int = pydantic.Field(ge=0, le=9)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The model's own template knows no tools, so the flags have to take effect."""
    folder = tmp_path_factory.mktemp("server")
    own = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model = write_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3"], chat_template=own)
    template = folder / "template.jinja"
    template.write_text(template_of("qwen3") + "{{ '<think>' if add_generation_prompt }}")
    flags = [f"--chat-template={template}", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    with Server(model, folder, *flags, "--thinking-token-budget=6") as server:
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    # Strict validation holds every answer to OpenAI's own types.
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **options) as client:
        yield client


def calls_in(message):
    return [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]


def test_the_clients_own_joining_of_a_stream_gives_the_whole_answers_calls(client):
    asked = ASKED | {"messages": QUESTION, "tool_choice": "required", "n": 6}
    asked["tools"] = [openai.pydantic_function_tool(Sum)]
    whole = client.chat.completions.parse(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert calls_in(ours.message) == calls_in(theirs.message)
        assert ours.message.reasoning == theirs.message.reasoning
        assert (ours.finish_reason, theirs.finish_reason) == ("tool_calls", "tool_calls")
        assert ours.message.content is None
    calls = [call for choice in whole.choices for call in choice.message.tool_calls]
    assert len({call.id for call in calls}) == len(calls) > 6
    assert {type(call.function.parsed_arguments) for call in calls} == {Sum}
    assert whole.usage.completion_tokens_details == streamed.usage.completion_tokens_details
    assert 6 < whole.usage.completion_tokens_details.reasoning_tokens <= 36


def test_an_answer_goes_back_as_it_came_and_the_next_prompt_has_its_call(client, server):
    named = {"type": "function", "function": {"name": "add"}}
    asked = ASKED | {"tools": SMALL_TOOLS}
    first = client.chat.completions.create(messages=QUESTION, tool_choice=named, **asked)
    message = first.choices[0].message
    [call] = message.tool_calls
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Seven"}]
    asked |= {"max_tokens": 2, "extra_body": {"return_token_ids": True}}
    second = client.chat.completions.create(messages=messages, **asked)
    prompt = server.answer("/detokenize", {"tokens": second.prompt_token_ids})["prompt"]
    assert f'{{"name": "add", "arguments": {call.function.arguments}}}\n</tool_call>' in prompt
    assert message.reasoning in prompt
    assert "<tool_response>\nSeven\n</tool_response>" in prompt
    messages[1] = message.model_dump()
    tokenized = server.answer("/tokenize", {"messages": messages, "tools": SMALL_TOOLS})
    assert tokenized["tokens"] == second.prompt_token_ids


def test_a_schema_applies_after_reasoning_that_is_the_same_streamed_or_hidden(client, server):
    answer = client.chat.completions.parse(messages=QUESTION, response_format=Sum, **ASKED)
    message = answer.choices[0].message
    assert isinstance(message.parsed, Sum)
    assert message.reasoning

    schema = {"name": "Sum", "schema": openai.pydantic_function_tool(Sum)["function"]["parameters"]}
    body = ASKED | {"messages": QUESTION, "logprobs": True}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    whole = server.answer(CHAT, body)
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    assert timeless(join(events(server.post(CHAT, body | stream).text))) == timeless(whole)
    [hidden] = server.answer(CHAT, body | {"include_reasoning": False})["choices"]
    assert hidden["message"] == {"role": "assistant", "content": message.content}
    assert json.loads(message.content) == message.parsed.model_dump()
