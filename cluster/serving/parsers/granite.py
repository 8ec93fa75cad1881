"""The tool and reasoning parser for Granite 3."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.serving.messages import ConversationMessage, PartKind, Tool
from cluster.serving.parsers.base import CallPunctuation, ExpectedReply, ReasoningMarkers
from cluster.serving.parsers.history import calls_as_list, roles_named_in
from cluster.serving.parsers.json_calls import JsonCallParser
from cluster.serving.parsers.scanner import Reading, ReplyScanner


class GraniteParser(JsonCallParser):
    """Parses calls that are written as a JSON list.

    Granite 3's templates show no calls, so earlier ones are written into the text. After reasoning, Granite 3.3 wraps
    its answer in `<response>` tags, which are removed.
    """

    opening = "<|tool_call|>"
    closing = "</tool_call>"
    other_openings = ("<tool_call>",)  # Granite 3.1 writes this one, whatever its system message asks for
    markers = (closing,)
    punctuation = CallPunctuation(before="[", between=", ", after="]")

    def __init__(self, reasoning_markers: ReasoningMarkers | None, template: str) -> None:
        super().__init__(reasoning_markers)
        self._result_role = "tool_response" if "tool_response" in roles_named_in(template) else "tool"

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        shown = [
            replace(message, role=self._result_role) if message.role == "tool" else calls_as_list(message, self.opening)
            for message in messages
        ]
        return shown, tools

    def read_answer(self, scanner: ReplyScanner, expected: ExpectedReply) -> Reading[None]:
        if self.reasoning_markers and (yield from scanner.accept("<response>")):
            call_openings = self.openings if expected.tools else ()
            marker = yield from scanner.pass_on(PartKind.TEXT, ["</response>", *call_openings])
            if marker in self.openings:
                if (yield from self.read_calls(scanner, expected, marker)) and not expected.parallel:
                    return
                yield from scanner.accept("</response>")
        yield from super().read_answer(scanner, expected)
