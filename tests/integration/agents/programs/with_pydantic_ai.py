import asyncio

from pydantic_ai import Agent
from weather import INSTRUCTIONS, MODEL, QUESTION, get_weather, report

agent = Agent(f"openai:{MODEL}", instructions=INSTRUCTIONS, tools=[get_weather])


async def main():
    report("whole", (await agent.run(QUESTION)).output)
    async with agent.run_stream(QUESTION) as run:
        report("streamed", await run.get_output())


asyncio.run(main())
