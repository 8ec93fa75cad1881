"""A real model that calls a tool, and then answers if the tool's result has reached its prompt.

Its template ends the prompt with a token that says where the conversation stands, and that token decides the reply.
"""

import json

from tests.support.parsers import write_tokenizer
from tests.support.reciter import FIRST_PIECE, write_chain

AGENT = "agent"
THOUGHT, ANSWER = "I need a tool.", "Take a coat."
PATCH = "*** Begin Patch\n*** Add File: sleet.txt\n+Oslo\n*** End Patch\n"

_CALLS = {  # by a word in the user's last message
    "weather": ("weather", {"city": "Oslo"}),
    "shell": ("exec_command", {"cmd": "echo sleet"}),
    "patch": ("apply_patch", {"input": PATCH}),
    "goal": ("goals__create_goal", {"objective": "sleet"}),
}
_TEMPLATE = """{# <tool_call> <think> #}{{ tools | tojson }}
{%- for message in messages %}
    {{- message.role }}: {{ message.reasoning_content }} {{ message.content }} {{ message.tool_calls | default([]) }}
{%- endfor %}
{%- set results = messages | selectattr("role", "equalto", "tool") | map(attribute="content") | join %}
{%- set question = (messages | selectattr("role", "equalto", "user") | list)[-1].content %}
{%- if "sleet" in results %}<answer>{% elif results %}<lost>
{%- else %}{% for word in WORDS if word in question %}<{{ word }}>{% endfor %}{% endif %}"""


def write_agent(folder):
    replies = {"<answer>": ANSWER, "<lost>": "The tool failed."}
    for word, (name, arguments) in _CALLS.items():
        call = json.dumps({"name": name, "arguments": arguments})
        replies[f"<{word}>"] = f"<think>{THOUGHT}</think><tool_call>\n{call}\n</tool_call>"
    template = _TEMPLATE.replace("WORDS", json.dumps(list(_CALLS)))
    tokenizer = write_tokenizer(folder, template, special=replies, pieces=[text.encode() for text in replies.values()])
    steps = [(tokenizer.convert_tokens_to_ids(cue), FIRST_PIECE + index) for index, cue in enumerate(replies)]
    return write_chain(folder, len(tokenizer), steps, context=65_536)
