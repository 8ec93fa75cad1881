"""The tool and reasoning parsers for Mistral's models, whose calls follow `[TOOL_CALLS]`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from cluster.serving.messages import ConversationMessage, Json, PartKind, Tool
from cluster.serving.parsers.base import CallPunctuation, ExpectedReply, ReasoningMarkers, stream_arguments
from cluster.serving.parsers.history import joined
from cluster.serving.parsers.json_calls import JsonCallParser
from cluster.serving.parsers.lark import LarkWriter
from cluster.serving.parsers.scanner import Reading, ReplyScanner

_ROLES_MUST_ALTERNATE = re.compile(r"""raise_exception\((['"])[^'"]*must alternate[^'"]*\1\)""")


class MistralParser(JsonCallParser):
    """Parses Mistral 7B v0.3, Nemo and the first Ministral, which write their calls as a JSON list."""

    opening = "[TOOL_CALLS]"
    punctuation = CallPunctuation(before="[", between=", ", after="]")

    def __init__(self, reasoning_markers: ReasoningMarkers | None, template: str) -> None:
        super().__init__(reasoning_markers)
        self._alternates = bool(_ROLES_MUST_ALTERNATE.search(template))

    def amend_template(self, template: str) -> str:
        """Let the user speak after a tool result, as agents do. The template can write that, but refuses to."""
        return _ROLES_MUST_ALTERNATE.sub("''", template)

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        *earlier, last = map(_with_short_ids, messages)
        # The template refuses an empty reply.
        shown = [message for message in earlier if message.role != "assistant" or message.content or message.calls]
        shown.append(last)
        if self._alternates:
            shown = joined(shown)
        return shown, tools


class NamedMistralParser(MistralParser):
    """Parses later Mistral models, which write the name outside the JSON: `[TOOL_CALLS]name[ARGS]{...}`."""

    markers = ("[ARGS]", "[CALL_ID]")
    punctuation = CallPunctuation(before="", between=MistralParser.opening, after="")

    def reasoning_variables(self, effort: str) -> Json:
        if not self.reasons:
            return {}
        return {"reasoning_effort": "none" if effort == "none" else "high"}

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        return super().adapt_history([self._with_reasoning_in_text(message) for message in messages], tools)

    def call_rule(self, lark: LarkWriter, name: str, arguments: str) -> str:
        return f"{lark.literal(f'{name}[ARGS]')} {arguments}"

    def read_calls(self, scanner: ReplyScanner, expected: ExpectedReply, opening: str) -> Reading[bool]:
        head, marker = yield from scanner.gather("[ARGS]")
        name = head.partition("[CALL_ID]")[0].strip()
        if not (marker and name):
            scanner.emit(PartKind.TEXT, opening + head + marker)
            return False
        yield from stream_arguments(scanner, name)
        return True

    def _with_reasoning_in_text(self, message: ConversationMessage) -> ConversationMessage:
        """Move a message's reasoning into its text, since the template reads no field for reasoning."""
        if not (self.reasoning_markers and message.reasoning):
            return message
        opening, closing = self.reasoning_markers
        return replace(message, content=f"{opening}{message.reasoning}{closing}{message.content}", reasoning="")


def _with_short_ids(message: ConversationMessage) -> ConversationMessage:
    """Replace a message's call ids with hashes, since the templates insist on nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in message.calls)
    return replace(message, call_id=short(message.call_id) if message.role == "tool" else "", calls=calls)
