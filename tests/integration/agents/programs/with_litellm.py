import json

import litellm
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report

parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {"name": "get_weather", "description": "Get the weather.", "parameters": parameters}


def streamed(**request):
    return litellm.stream_chunk_builder(list(litellm.completion(**request, stream=True)))


def converse(ask, model):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": function}]
    for _ in range(5):
        message = ask(model=model, messages=messages, tools=tools).choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            output = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


for label, prefix in {"": "openai", "responses, ": "openai/responses"}.items():
    report(f"{label}whole", converse(litellm.completion, f"{prefix}/{MODEL}"))
    report(f"{label}streamed", converse(streamed, f"{prefix}/{MODEL}"))
