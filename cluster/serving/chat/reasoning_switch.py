"""Turns reasoning on and off where the chat template's own switch does not.

Granite 3 and Ministral 3 Reasoning reason when their default system message tells them to. Their templates leave that
message out when the conversation has its own, and Ministral's has no switch at all.
"""

from dataclasses import replace

from cluster.serving.chat.renderer import GREETING, TemplateRefused, TemplateRenderer
from cluster.serving.messages import Chat, ConversationMessage
from cluster.serving.parsers.history import with_instructions

_PLACEHOLDER = "the-system-message"
_SWITCHES = ("enable_thinking", "thinking")


class ReasoningSwitch:
    """Finds the template's instruction to reason, and adds it to a chat or keeps it out."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer = renderer
        parser = renderer.parser
        system_when_on = self._default_system(Chat([], variables=parser.reasoning_variables("high")))
        system_when_off = self._default_system(Chat([], variables=parser.reasoning_variables("none")))
        self._on_by_default = system_when_on == system_when_off
        instruction = system_when_on if self._on_by_default else system_when_on.removeprefix(system_when_off)
        instruction = instruction.strip()
        markers = parser.reasoning_markers
        # The text that tells the model to reason, or None if this template needs no such help.
        self._instruction = instruction if markers and markers.opening in instruction else None

    def apply(self, chat: Chat) -> Chat:
        """Return the chat with the system message that its choice of reasoning needs."""
        if self._instruction is None or (wanted := _wants_reasoning(chat)) is None:
            return chat
        messages = list(chat.messages)
        system = [message.content for message in messages if message.role == "system"]
        if not wanted:
            if self._on_by_default and not system:
                # An empty system message displaces the default one, which would ask for reasoning.
                return replace(chat, messages=[ConversationMessage("system"), *messages])
            return chat
        default = "" if system else self._default_system(chat)
        if any(self._instruction in text for text in (default, *system)):
            return chat
        return replace(chat, messages=with_instructions(messages, f"{default}\n{self._instruction}".lstrip()))

    def _default_system(self, chat: Chat) -> str:
        """Return the system message that the template writes by default, given this chat's tools and variables."""
        chat = replace(chat, continued=False)
        try:
            without = self._renderer.adapt_and_render(replace(chat, messages=[GREETING]))
            filled = self._renderer.adapt_and_render(
                replace(chat, messages=[ConversationMessage("system", _PLACEHOLDER), GREETING])
            )
        except TemplateRefused:
            return ""
        before, found, after = filled.partition(_PLACEHOLDER)
        if found and without.startswith(before) and without.endswith(after):
            return without[len(before) : len(without) - len(after)]
        return ""


def _wants_reasoning(chat: Chat) -> bool | None:
    """Return whether the chat asks for reasoning, or None if it leaves that to the model."""
    for name in _SWITCHES:
        if name in chat.variables:
            return bool(chat.variables[name])
    return None if chat.reasoning.effort is None else chat.reasoning.effort != "none"
