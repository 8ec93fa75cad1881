"""A tool loop through the OpenAI Agents SDK. usage: URL MODEL chat|responses whole|stream"""

import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

url, model, protocol, mode = sys.argv[1:]


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"sleet in {city}"


async def main():
    kind = OpenAIResponsesModel if protocol == "responses" else OpenAIChatCompletionsModel
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    agent = Agent(name="forecaster", instructions="Be brief.", model=kind(model, client), tools=[weather])
    if mode == "whole":
        return await Runner.run(agent, "What is the weather in Oslo?")
    run = Runner.run_streamed(agent, "What is the weather in Oslo?")
    async for _ in run.stream_events():
        pass
    return run


print(asyncio.run(main()).final_output)
