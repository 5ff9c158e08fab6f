import json

import openai
import pydantic
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report


class Place(pydantic.BaseModel):
    city: str


client = openai.OpenAI()
tool = openai.pydantic_function_tool(Place, name="get_weather", description="Get the weather.")


def streamed(**request):
    with client.responses.stream(**request) as stream:
        return stream.get_final_response()


def converse(ask):
    items = [{"role": "user", "content": QUESTION}]
    for _ in range(5):
        response = ask(model=MODEL, instructions=INSTRUCTIONS, input=items, tools=[tool])
        items += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        for call in calls:
            output = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": output}
            )


report("whole", converse(client.responses.parse))
report("streamed", converse(streamed))
