"""How a family writes reasoning and tool calls: how to read them, how to force them, and how to show it old ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cluster.serving.messages import ConversationMessage, Json, Kind, Tool
from cluster.serving.parsers.lark import Lark
from cluster.serving.parsers.scanner import JsonValue, Reading, Scanner


class ReplyStart(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # the model decides whether to reason
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    start: ReplyStart = ReplyStart.ANSWER
    tools: frozenset[str] = frozenset()
    parallel: bool = True
    constrained_answer: bool = False  # so a marker within the answer is text


class ReplyParser(ABC):
    """Optional reasoning between two markers, then text, then calls."""

    opening: str  # begins the calls
    other_openings: tuple[str, ...] = ()  # some models of the family write these instead
    markers: tuple[str, ...] = ()  # its other markers that may be special tokens, which are otherwise not decoded
    stop_markers: tuple[str, ...] = ()  # end a turn, whether or not the model's configuration lists them
    calls_follow_text = True
    always_reasons = False
    template: str | None = None  # for a family that ships none

    def __init__(self, thought: tuple[str, str] | None) -> None:
        self.thought = thought

    @property
    def reasons(self) -> bool:
        return self.thought is not None

    @property
    def openings(self) -> tuple[str, ...]:
        return self.opening, *self.other_openings

    def amend(self, template: str) -> str:
        """The model's own template, as it is to be run."""
        return template

    def variables(self, effort: str) -> Json:
        """What tells the template how hard to reason."""
        return dict.fromkeys(("enable_thinking", "thinking"), effort != "none")

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        """The messages and the tools as the template can take them."""
        return messages, tools

    def start(self, prompt: str) -> ReplyStart:
        tail = prompt[-64:].rstrip()
        if not self.thought or tail.endswith(self.thought[1]):
            return ReplyStart.ANSWER
        return ReplyStart.REASONING if tail.endswith(self.thought[0]) else ReplyStart.OPEN

    def read(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        """Returns at the end of the text, or where the reply must end."""
        if self.thought and expected.start is not ReplyStart.ANSWER:
            if expected.start is ReplyStart.REASONING or (yield from scanner.accept(self.thought[0])):
                yield from scanner.skip_space()
                yield from scanner.pass_on(Kind.REASONING, self.thought[1:])
                yield from scanner.skip_space()
        yield from self.read_answer(scanner, expected)

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        if not expected.tools or (expected.constrained_answer and not (yield from scanner.peek(*self.openings))):
            yield from scanner.pass_on(Kind.TEXT)
        while opening := (yield from scanner.pass_on(Kind.TEXT, self.openings)):
            if (yield from self.read_calls(scanner, expected, opening)):
                if not expected.parallel:
                    return
                yield from scanner.skip_space()

    @abstractmethod
    def read_calls(self, scanner: Scanner, expected: Expected, opening: str) -> Reading[bool]:
        """Read what follows `opening`. What proves to be no call is passed on as text, and the result is False."""

    def reply_rule(
        self, lark: Lark, start: ReplyStart, budget: int | None, answer: str | None, calls: str | None
    ) -> str:
        """A reply that is one of `answer` and `calls`, after reasoning of at most `budget` tokens."""
        rule = lark.either([answer, calls])
        if start is ReplyStart.ANSWER:
            return rule
        return f"({self.thought_rule(lark, start, budget)} SPACE?){'?' if start is ReplyStart.OPEN else ''} {rule}"

    def thought_rule(self, lark: Lark, start: ReplyStart, budget: int | None) -> str:
        assert self.thought
        opening, closing = self.thought
        return f"{lark.literal(opening) if start is ReplyStart.OPEN else ''} {lark.text_until(closing, budget)}"

    def text_rule(self, lark: Lark) -> str:
        """An answer without calls."""
        return lark.text_without(self.openings)

    def calls_rule(self, lark: Lark, arguments: dict[str, str], parallel: bool, after_text: bool) -> str:
        """Calls of these tools, each with the rule for its arguments."""
        if after_text and self.calls_follow_text:
            opening = lark.text_until_any(self.openings)
        else:
            opening = lark.literal(self.opening)
        call = lark.either([self.call_rule(lark, name, rule) for name, rule in arguments.items()])
        before, between, after = map(lark.literal, self.punctuation)
        return f"{opening} {before} {call} {f'({between} {call})*' if parallel else ''} {after}"

    @property
    @abstractmethod
    def punctuation(self) -> tuple[str, str, str]:
        """What stands after `opening`, between two calls, and after the last."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, arguments: str) -> str: ...


def stream_arguments(scanner: Scanner, name: str) -> Reading[None]:
    """Begin a call, and pass on the JSON object that comes next as its arguments."""
    scanner.emit(Kind.CALL, "", name)
    if not (yield from scanner.peek("{")):
        scanner.emit(Kind.CALL, "{}" if scanner.unread.strip() else "")
        return
    yield from scanner.skip_space()
    value = JsonValue()
    while text := (yield from scanner.advance(value)):
        scanner.emit(Kind.CALL, text)
