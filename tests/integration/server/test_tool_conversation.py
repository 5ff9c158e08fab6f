"""A conversation with tools, as OpenAI's own client sends it."""

import openai
from chat_templates import call, say
from live_server import KEY, NAME
from openai.types.chat import ChatCompletionMessage


def test_an_agents_history_is_answered_and_the_log_names_what_the_template_drops(tiny):
    asks = ChatCompletionMessage(role="assistant", content=None, tool_calls=[call('{"a": 1}')])
    messages = [say("developer", "Be brief."), say("user", "Rain?"), asks]
    messages.append(say("tool", [{"type": "text", "text": "No"}], tool_call_id="call00001"))
    asked = {"model": NAME, "max_tokens": 2, "extra_body": {"return_token_ids": True}}
    with openai.OpenAI(base_url=f"{tiny.url}/v1", api_key=KEY, max_retries=0) as client:
        first = client.chat.completions.create(messages=messages, **asked)
        reply = first.choices[0].message
        messages += [reply.model_dump(), say("user", "Thanks")]
        second = client.chat.completions.create(messages=messages, **asked)

    prompt = tiny.answer("/detokenize", {"tokens": second.prompt_token_ids})["prompt"]
    history = "system: Be brief.\nuser: Rain?\nassistant: \ntool: No\n"
    assert prompt == f"{history}assistant: {reply.content}\nuser: Thanks\nassistant: "
    assert "The chat template drops some or all of the tool_calls" in tiny.log
