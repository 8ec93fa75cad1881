"""Finds out what a chat template leaves out of a prompt.

Templates trim, escape and cut the texts that they show, and a short text may occur in a prompt by chance. So the
question is put to a stand-in: a conversation of the same shape, in which each text is a unique mark.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cluster.serving.messages import Call, Chat, ConversationMessage, Tool

_MARK = re.compile(r"mark\d+end")
_SPLIT = re.compile(r"""split\(['"]([^'"]+)['"]""")


class MarkedText(NamedTuple):
    """A text of the request, which a mark replaces in the stand-in."""

    path: str  # in the request's body
    essential: bool  # false for a speaker's name and earlier reasoning, which templates drop on purpose


class TemplateProbe:
    """Builds the stand-in for a chat, as `chat`, and checks the prompt that a template makes of it."""

    def __init__(self, chat: Chat) -> None:
        self._texts: dict[str, MarkedText] = {}
        messages = [self._marked_message(message) for message in chat.messages]
        tools = []
        if chat.toolbox.tools:
            tools.append(Tool(self._mark("tools"), description="", parameters={"type": "object", "properties": {}}))
        self.chat = replace(chat, messages=messages, toolbox=replace(chat.toolbox, tools=tuple(tools)))

    def missing_from(self, prompt: str) -> list[MarkedText]:
        """Return the texts whose marks are missing from the stand-in's prompt."""
        shown = set(_MARK.findall(prompt))
        return [text for mark, text in self._texts.items() if mark not in shown]

    def _marked_message(self, message: ConversationMessage) -> ConversationMessage:
        path = message.path
        named = message.name and message.role != "tool"  # a result's name repeats that of its call
        return replace(
            message,
            content=self._mark(path) if message.content else "",
            reasoning=self._mark(f"{path}.reasoning", essential=False) if message.reasoning else "",
            name=self._mark(f"{path}.name", essential=False) if named else message.name,
            calls=tuple(self._marked_call(call, path) for call in message.calls),
        )

    def _marked_call(self, call: Call, path: str) -> Call:
        if isinstance(call.arguments, str):
            return Call(call.id, name=self._mark(path), arguments=self._mark(path))
        return Call(call.id, name=self._mark(path), arguments={"argument": self._mark(path)} if call.arguments else {})

    def _mark(self, path: str, essential: bool = True) -> str:
        """Return a new mark that stands for the text at `path`."""
        mark = f"mark{len(self._texts)}end"
        self._texts[mark] = MarkedText(path, essential)
        return mark


class CutDetector:
    """Finds assistant text that a template drops when it splits a message at a marker such as `</think>`.

    The stand-in holds no markers, so this looks at the real prompt.
    """

    def __init__(self, template: str) -> None:
        markers = {found[1] for found in _SPLIT.finditer(template)}
        self._marker = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")

    def first_in(self, messages: Sequence[ConversationMessage], prompt: str) -> list[str]:
        """Return the path of the first text that has lost a part, in a list that is empty if none has."""
        position = 0
        for message in messages:
            if message.role == "assistant" and self._marker.search(message.content):
                for part in map(str.strip, self._marker.split(message.content)):
                    if (position := prompt.find(part, position)) < 0:
                        return [f"{message.path}.content"]
                    position += len(part)
        return []
