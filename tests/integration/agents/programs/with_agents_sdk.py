import asyncio

from agents import Agent, Runner, function_tool
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report

# The SDK takes what is before a name's first slash for its provider.
agent = Agent(
    name="Bot",
    model=f"openai/{MODEL}",
    instructions=INSTRUCTIONS,
    tools=[function_tool(get_weather)],
)


async def main():
    report("whole", (await Runner.run(agent, QUESTION)).final_output)
    run = Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    report("streamed", run.final_output)


asyncio.run(main())
