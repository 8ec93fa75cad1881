"""Turning reasoning on and off where the template's own switch does not.

Granite 3 and Ministral 3 Reasoning reason when their default system message tells them to. Their templates leave that
message out when the conversation has its own, and Ministral's has no switch at all.
"""

from dataclasses import replace

from cluster.serving.chat.renderer import GREETING, Refused, Renderer
from cluster.serving.messages import Chat, ConversationMessage
from cluster.serving.parsers.history import with_instructions

_PLACEHOLDER = "the-system-message"
_SWITCHES = ("enable_thinking", "thinking")


class ReasoningSwitch:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, parser = renderer, renderer.parser
        on = self._default_system(Chat([], variables=parser.variables("high")))
        off = self._default_system(Chat([], variables=parser.variables("none")))
        self._on_by_default = on == off
        instruction = (on if self._on_by_default else on.removeprefix(off)).strip()
        self._instruction = instruction if parser.thought and parser.thought[0] in instruction else None

    def apply(self, chat: Chat) -> Chat:
        """The chat with the system message that its choice of reasoning needs."""
        if self._instruction is None or (wanted := _wants_reasoning(chat)) is None:
            return chat
        messages = list(chat.messages)
        system = [message.content for message in messages if message.role == "system"]
        if not wanted:
            return (
                replace(chat, messages=[ConversationMessage("system"), *messages])
                if self._on_by_default and not system
                else chat
            )
        default = "" if system else self._default_system(chat)
        if any(self._instruction in text for text in (default, *system)):
            return chat
        return replace(chat, messages=with_instructions(messages, f"{default}\n{self._instruction}".lstrip()))

    def _default_system(self, chat: Chat) -> str:
        """What the template writes where a system message would stand, given this chat's tools and variables."""
        chat = replace(chat, continued=False)
        try:
            without = self._renderer.present(replace(chat, messages=[GREETING]))
            filled = self._renderer.present(
                replace(chat, messages=[ConversationMessage("system", _PLACEHOLDER), GREETING])
            )
        except Refused:
            return ""
        before, found, after = filled.partition(_PLACEHOLDER)
        if found and without.startswith(before) and without.endswith(after):
            return without[len(before) : len(without) - len(after)]
        return ""


def _wants_reasoning(chat: Chat) -> bool | None:
    """None leaves it to the model."""
    for name in _SWITCHES:
        if name in chat.variables:
            return bool(chat.variables[name])
    return None if chat.reasoning.effort is None else chat.reasoning.effort != "none"
