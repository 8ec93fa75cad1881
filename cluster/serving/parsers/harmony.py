"""gpt-oss. A reply is a series of messages, each with a header that names its channel and any tool that it is for."""

import re
from collections.abc import Sequence

from cluster.serving.messages import ConversationMessage, Json, Kind, Tool
from cluster.serving.parsers.base import Expected, ReplyParser, ReplyStart
from cluster.serving.parsers.history import one_call_at_a_time, text_apart, text_as_reasoning
from cluster.serving.parsers.lark import Lark
from cluster.serving.parsers.scanner import Reading, Scanner

CHANNEL, _BODY, _END, _START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Harmony(ReplyParser):
    opening, calls_follow_text = f"{CHANNEL}commentary to=functions.", False
    markers = (_BODY, _END, _START, "<|constrain|>")
    stop_markers = ("<|call|>", "<|return|>")
    punctuation = "", "", ""
    always_reasons = True

    def __init__(self) -> None:
        super().__init__((f"{CHANNEL}analysis{_BODY}", f"{_END}{_START}assistant"))

    def variables(self, effort: str) -> Json:
        return {"reasoning_effort": _EFFORTS.get(effort, effort)}

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        """Text beside a call is shown as reasoning, until a final answer follows and the template drops that."""
        answered = max((i + 1 for i, m in enumerate(messages) if m.role == "assistant" and not m.calls), default=0)
        shown = [*text_apart(messages[:answered]), *map(text_as_reasoning, messages[answered:])]
        return one_call_at_a_time(shown), tools

    def start(self, prompt: str) -> ReplyStart:
        return ReplyStart.OPEN

    def read(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        if expected.start is ReplyStart.ANSWER:
            yield from scanner.pass_on(Kind.TEXT, [_END])
        while (yield from scanner.peek(CHANNEL, _START, "to=")):
            if (yield from self.read_calls(scanner, expected, "")):
                return
        yield from scanner.pass_on(Kind.TEXT)

    def read_calls(self, scanner: Scanner, expected: Expected, opening: str) -> Reading[bool]:
        """One message, which may or may not be a call."""
        header, marker = yield from scanner.gather(_BODY)
        if marker and expected.tools and (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header)):
            scanner.emit(Kind.CALL, "", recipient[1])
            yield from scanner.pass_on(Kind.CALL, [_END])
            return True
        yield from scanner.pass_on(Kind.REASONING if f"{CHANNEL}analysis" in header else Kind.TEXT, [_END])
        return False

    def reply_rule(
        self, lark: Lark, start: ReplyStart, budget: int | None, answer: str | None, calls: str | None
    ) -> str:
        final = lark.literal(f"{CHANNEL}final{_BODY}") if start is not ReplyStart.ANSWER else ""
        return super().reply_rule(lark, start, budget, answer and f"{final} {answer}", calls)

    def calls_rule(self, lark: Lark, arguments: dict[str, str], parallel: bool, after_text: bool) -> str:
        return super().calls_rule(lark, arguments, False, False)  # a call ends the turn

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        return f"{lark.literal(f'{name} <|constrain|>json{_BODY}')} {arguments}"
