"""The interface of a tool and reasoning parser, with the behaviour that most formats share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from cluster.serving.messages import ConversationMessage, Json, PartKind, Tool
from cluster.serving.parsers.lark import LarkWriter
from cluster.serving.parsers.scanner import JsonEndFinder, Reading, ReplyScanner


class ReplyStart(Enum):
    """The state in which the prompt leaves the reply."""

    OPEN = auto()  # the model decides whether to reason
    REASONING = auto()  # the prompt has opened the reasoning
    ANSWER = auto()  # no reasoning can follow


@dataclass(frozen=True)
class ExpectedReply:
    """What the parser should expect in one reply."""

    start: ReplyStart = ReplyStart.ANSWER
    tools: Mapping[str, Json] = field(default_factory=dict)  # the schema of each tool's parameters, by its name
    parallel: bool = True  # whether the reply may hold more than one call
    constrained_answer: bool = False  # if so, a marker within the answer is ordinary text
    constrained_calls: bool = False  # if so, any call is written exactly as the parser's grammar has it


class ReasoningMarkers(NamedTuple):
    """The texts between which a model writes its reasoning, such as `<think>` and `</think>`."""

    opening: str
    closing: str


class CallPunctuation(NamedTuple):
    """The text around the tool calls that a grammar forces."""

    before: str  # between the parser's `opening` and the first call
    between: str  # between two calls
    after: str  # after the last call


class ReplyParser(ABC):
    """A tool and reasoning parser. By default a reply is optional reasoning, then text, then tool calls.

    A parser has three jobs. `amend_template`, `reasoning_variables` and `adapt_history` prepare the prompt. The `read`
    methods parse a reply as it streams. The `_rule` methods write the grammar that forces the format.

    One parser serves all of a model's requests, so the state of a reply lives in its `ReplyScanner`.
    """

    opening: str  # the marker that begins the tool calls
    other_openings: tuple[str, ...] = ()  # markers that some models of the family write instead
    markers: tuple[str, ...] = ()  # other markers that may be special tokens, which are otherwise not decoded
    stop_markers: tuple[str, ...] = ()  # markers that end a turn, whether or not the model's configuration lists them
    calls_follow_text = True  # whether a grammar lets text come before the calls
    always_reasons = False
    template: str | None = None  # a chat template, for a family that ships none

    def __init__(self, reasoning_markers: ReasoningMarkers | None) -> None:
        self.reasoning_markers = reasoning_markers

    @property
    def reasons(self) -> bool:
        """Whether the model can reason before it answers."""
        return self.reasoning_markers is not None

    @property
    def openings(self) -> tuple[str, ...]:
        return self.opening, *self.other_openings

    def openings_for(self, expected: ExpectedReply) -> Sequence[str]:
        """Return the markers that begin the tool calls of one reply."""
        return self.openings

    def amend_template(self, template: str) -> str:
        """Return the model's own chat template, with any changes that it needs before it is run."""
        return template

    def reasoning_variables(self, effort: str) -> Json:
        """Return the template variables that ask for this reasoning effort."""
        return dict.fromkeys(("enable_thinking", "thinking"), effort != "none")

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        """Return the messages and the tools in a form that the chat template can take."""
        return messages, tools

    def start(self, prompt: str) -> ReplyStart:
        """Tell from the end of the prompt whether the reply begins with reasoning."""
        tail = prompt[-64:].rstrip()
        if not self.reasoning_markers or tail.endswith(self.reasoning_markers.closing):
            return ReplyStart.ANSWER
        if tail.endswith(self.reasoning_markers.opening):
            return ReplyStart.REASONING
        return ReplyStart.OPEN

    def read(self, scanner: ReplyScanner, expected: ExpectedReply) -> Reading[None]:
        """Parse a whole reply into the scanner's parts. Return at the end of the text, or where the reply must end."""
        if self.reasoning_markers and expected.start is not ReplyStart.ANSWER:
            if expected.start is ReplyStart.REASONING or (yield from scanner.accept(self.reasoning_markers.opening)):
                yield from scanner.skip_space()
                yield from self.read_reasoning(scanner, expected, self.reasoning_markers.closing)
                yield from scanner.skip_space()
        yield from self.read_answer(scanner, expected)

    def read_reasoning(self, scanner: ReplyScanner, expected: ExpectedReply, closing: str) -> Reading[None]:
        """Parse reasoning that has been opened, and the marker that closes it."""
        yield from scanner.pass_on(PartKind.REASONING, [closing])

    def read_answer(self, scanner: ReplyScanner, expected: ExpectedReply) -> Reading[None]:
        """Parse the text and the tool calls that follow any reasoning."""
        if not expected.tools or (expected.constrained_answer and not (yield from scanner.peek(*self.openings))):
            yield from scanner.pass_on(PartKind.TEXT)
        openings = self.openings_for(expected)
        while opening := (yield from scanner.pass_on(PartKind.TEXT, openings)):
            if (yield from self.read_calls(scanner, expected, opening)):
                if not expected.parallel:
                    return
                yield from scanner.skip_space()

    @abstractmethod
    def read_calls(self, scanner: ReplyScanner, expected: ExpectedReply, opening: str) -> Reading[bool]:
        """Parse what follows `opening`, and return whether it held a call. If not, it is passed on as text."""

    def reply_rule(
        self, lark: LarkWriter, start: ReplyStart, budget: int | None, answer: str | None, calls: str | None
    ) -> str:
        """Return the rule for reasoning of at most `budget` tokens, followed by either `answer` or `calls`."""
        rule = lark.either([answer, calls])
        if start is ReplyStart.ANSWER:
            return rule
        reasoning = self.reasoning_rule(lark, start, budget)
        optional = "?" if start is ReplyStart.OPEN else ""
        return f"({reasoning} SPACE?){optional} {rule}"

    def reasoning_rule(self, lark: LarkWriter, start: ReplyStart, budget: int | None) -> str:
        """Return the rule for reasoning of at most `budget` tokens, with its markers."""
        assert self.reasoning_markers
        opening = lark.literal(self.reasoning_markers.opening) if start is ReplyStart.OPEN else ""
        return f"{opening} {lark.text_until(self.reasoning_markers.closing, budget)}"

    def text_rule(self, lark: LarkWriter) -> str:
        """Return the rule for an answer without tool calls."""
        return lark.text_without(self.openings)

    def arguments_rule(self, lark: LarkWriter, schema: Json, strict: bool) -> str:
        """Return the rule for a call's arguments. Unless `strict`, it may skip keywords that it cannot enforce."""
        return lark.json(schema, lenient=not strict)

    def calls_rule(self, lark: LarkWriter, arguments: dict[str, str], parallel: bool, after_text: bool) -> str:
        """Return the rule for tool calls. `arguments` maps each tool's name to the rule for its arguments."""
        if after_text and self.calls_follow_text:
            opening = lark.text_until_any(self.openings)
        else:
            opening = lark.literal(self.opening)
        call = lark.either([self.call_rule(lark, name, rule) for name, rule in arguments.items()])
        before, between, after = map(lark.literal, self.punctuation)
        further_calls = f"({between} {call})*" if parallel else ""
        return f"{opening} {before} {call} {further_calls} {after}"

    @property
    @abstractmethod
    def punctuation(self) -> CallPunctuation:
        """The text around forced calls. A subclass sets it as a class attribute."""

    @abstractmethod
    def call_rule(self, lark: LarkWriter, name: str, arguments: str) -> str:
        """Return the rule for one call of the named tool, given the rule for its arguments."""


def stream_arguments(scanner: ReplyScanner, name: str) -> Reading[None]:
    """Begin a call, and pass on the JSON object that comes next as its arguments."""
    scanner.emit(PartKind.CALL, "", name)
    if not (yield from scanner.peek("{")):
        scanner.emit(PartKind.CALL, "{}" if scanner.unread.strip() else "")
        return
    yield from scanner.skip_space()
    value = JsonEndFinder()
    while text := (yield from scanner.advance(value)):
        scanner.emit(PartKind.CALL, text)
