"""Finding out what a template leaves out of a prompt.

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


class Piece(NamedTuple):
    path: str  # in the request's body
    essential: bool  # templates drop a speaker's name and earlier reasoning on purpose


class Probe:
    def __init__(self, chat: Chat) -> None:
        self._pieces: dict[str, Piece] = {}
        messages = [self._message(message) for message in chat.messages]
        tools = [Tool(self._mark("tools"), "", {"type": "object", "properties": {}})] if chat.toolbox.tools else []
        self.chat = replace(chat, messages=messages, toolbox=replace(chat.toolbox, tools=tuple(tools)))

    def missing_from(self, prompt: str) -> list[Piece]:
        """What the stand-in's prompt lacks."""
        shown = set(_MARK.findall(prompt))
        return [piece for mark, piece in self._pieces.items() if mark not in shown]

    def _message(self, message: ConversationMessage) -> ConversationMessage:
        path = message.path
        named = message.name and message.role != "tool"  # a result's name repeats that of its call
        return replace(
            message,
            content=message.content and self._mark(path),
            reasoning=message.reasoning and self._mark(f"{path}.reasoning", essential=False),
            name=self._mark(f"{path}.name", essential=False) if named else message.name,
            calls=tuple(self._call(call, path) for call in message.calls),
        )

    def _call(self, call: Call, path: str) -> Call:
        if isinstance(call.arguments, str):
            return Call(call.id, self._mark(path), self._mark(path))
        return Call(call.id, self._mark(path), {"argument": self._mark(path)} if call.arguments else {})

    def _mark(self, path: str, essential: bool = True) -> str:
        mark = f"mark{len(self._pieces)}end"
        self._pieces[mark] = Piece(path, essential)
        return mark


class Cuts:
    """Finds assistant text that a template drops when it splits a message at a marker such as `</think>`.

    The stand-in holds no markers, so this looks at the real prompt.
    """

    def __init__(self, template: str) -> None:
        markers = {found[1] for found in _SPLIT.finditer(template)}
        self._marker = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")

    def first_in(self, messages: Sequence[ConversationMessage], prompt: str) -> list[str]:
        """The path of the first text that has lost a part, if any has."""
        position = 0
        for message in messages:
            if message.role == "assistant" and self._marker.search(message.content):
                for part in map(str.strip, self._marker.split(message.content)):
                    if (position := prompt.find(part, position)) < 0:
                        return [f"{message.path}.content"]
                    position += len(part)
        return []
