"""A tool loop through LangChain's agent. usage: URL MODEL chat|responses|anthropic whole|stream"""

import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

url, model, protocol, mode = sys.argv[1:]


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sleet in {city}"


options = {"model": model, "api_key": "none", "streaming": mode == "stream"}
if protocol == "anthropic":
    chat = ChatAnthropic(base_url=url, **options)
else:
    chat = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=protocol == "responses", **options)
state = create_agent(chat, [weather]).invoke({"messages": [("user", "What is the weather in Oslo?")]})
print(state["messages"][-1].text)
