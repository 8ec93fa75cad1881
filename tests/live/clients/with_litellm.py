"""A tool loop through LiteLLM. usage: URL MODEL PROVIDER whole|stream"""

import json
import sys

import litellm

url, model, provider, mode = sys.argv[1:]
parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": parameters}}]
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]


def turn():
    reply = litellm.completion(
        model=f"{provider}/{model}",
        api_base=url if provider == "anthropic" else f"{url}/v1",
        api_key="none",
        messages=messages,
        tools=tools,
        stream=mode == "stream",
    )
    return (litellm.stream_chunk_builder(list(reply)) if mode == "stream" else reply).choices[0].message


messages.append(first := turn())
for call in first.tool_calls:
    report = f"sleet in {json.loads(call.function.arguments)['city']}"
    messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": report})
print(turn().content)
