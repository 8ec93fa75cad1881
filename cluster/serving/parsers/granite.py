"""Granite 3. Its templates show no calls, and after reasoning 3.3 wraps its answer in tags."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.serving.messages import ConversationMessage, Kind, Tool
from cluster.serving.parsers.base import Expected
from cluster.serving.parsers.history import calls_as_list, roles_named_in
from cluster.serving.parsers.json_calls import JsonCalls
from cluster.serving.parsers.scanner import Reading, Scanner


class Granite(JsonCalls):
    opening, closing = "<|tool_call|>", "</tool_call>"
    other_openings = ("<tool_call>",)  # Granite 3.1 writes this one, whatever its system message asks for
    markers = (closing,)
    punctuation = "[", ", ", "]"

    def __init__(self, thought: tuple[str, str] | None, template: str) -> None:
        super().__init__(thought)
        self._result_role = "tool_response" if "tool_response" in roles_named_in(template) else "tool"

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        return [
            replace(message, role=self._result_role) if message.role == "tool" else calls_as_list(message, self.opening)
            for message in messages
        ], tools

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        if self.thought and (yield from scanner.accept("<response>")):
            marker = yield from scanner.pass_on(Kind.TEXT, ["</response>", *(self.openings if expected.tools else ())])
            if marker in self.openings:
                if (yield from self.read_calls(scanner, expected, marker)) and not expected.parallel:
                    return
                yield from scanner.accept("</response>")
        yield from super().read_answer(scanner, expected)
