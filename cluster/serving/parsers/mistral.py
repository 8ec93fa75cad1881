"""Mistral's models, whose calls follow `[TOOL_CALLS]`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from cluster.serving.messages import ConversationMessage, Json, Kind, Tool
from cluster.serving.parsers.base import Expected, stream_arguments
from cluster.serving.parsers.history import joined
from cluster.serving.parsers.json_calls import JsonCalls
from cluster.serving.parsers.lark import Lark
from cluster.serving.parsers.scanner import Reading, Scanner

_ROLES_MUST_ALTERNATE = re.compile(r"""raise_exception\((['"])[^'"]*must alternate[^'"]*\1\)""")


class Mistral(JsonCalls):
    """Mistral 7B v0.3, Nemo and the first Ministral, which write a JSON list."""

    opening = "[TOOL_CALLS]"
    punctuation = "[", ", ", "]"

    def __init__(self, thought: tuple[str, str] | None, template: str) -> None:
        super().__init__(thought)
        self._alternates = bool(_ROLES_MUST_ALTERNATE.search(template))

    def amend(self, template: str) -> str:
        """Let the user speak after a tool result, as agents do. The template can write that, but refuses to."""
        return _ROLES_MUST_ALTERNATE.sub("''", template)

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        *earlier, last = map(_with_short_ids, messages)
        shown = [
            *(m for m in earlier if m.role != "assistant" or m.content or m.calls),
            last,
        ]  # it refuses empty replies
        return joined(shown) if self._alternates else shown, tools


class NamedMistral(Mistral):
    """Later models, which write the name outside the JSON."""

    markers = ("[ARGS]", "[CALL_ID]")
    punctuation = "", Mistral.opening, ""

    def variables(self, effort: str) -> Json:
        return {"reasoning_effort": "none" if effort == "none" else "high"} if self.reasons else {}

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        return super().present([self._with_reasoning_in_text(message) for message in messages], tools)

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        return f"{lark.literal(f'{name}[ARGS]')} {arguments}"

    def read_calls(self, scanner: Scanner, expected: Expected, opening: str) -> Reading[bool]:
        head, marker = yield from scanner.gather("[ARGS]")
        if not marker or not (name := head.partition("[CALL_ID]")[0].strip()):
            scanner.emit(Kind.TEXT, opening + head + marker)
            return False
        yield from stream_arguments(scanner, name)
        return True

    def _with_reasoning_in_text(self, message: ConversationMessage) -> ConversationMessage:
        """The template reads no field for reasoning."""
        if not (self.thought and message.reasoning):
            return message
        opening, closing = self.thought
        return replace(message, content=f"{opening}{message.reasoning}{closing}{message.content}", reasoning="")


def _with_short_ids(message: ConversationMessage) -> ConversationMessage:
    """The templates insist on ids of nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in message.calls)
    return replace(message, call_id=short(message.call_id) if message.role == "tool" else "", calls=calls)
