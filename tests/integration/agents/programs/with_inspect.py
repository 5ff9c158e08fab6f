import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import tool
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report


@tool(name="get_weather")
def weather():
    async def execute(city: str) -> str:
        """Get the current weather in a city.

        Args:
            city: The name of the city.
        """
        return get_weather(city)

    return execute


task = inspect_ai.Task(
    dataset=[Sample(input=QUESTION, target="17")],
    solver=[system_message(INSTRUCTIONS), use_tools(weather()), generate()],
    scorer=includes(),
    message_limit=12,
)
[log] = inspect_ai.eval(task, model=f"openai/{MODEL}", display="none")
assert log.status == "success", log.error
report("whole", log.samples[0].output.completion)
