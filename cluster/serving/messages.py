"""What the gateway asks of a model's deployment, and what it gets back, whichever protocol the client spoke."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from typing import Any, Literal, NamedTuple

from cluster.errors import ApiError
from cluster.serving.timing import ReplyTiming
from workers.model.weights_identity import WeightsIdentity

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """A tool call in an earlier message of the assistant's."""

    id: str
    name: str
    arguments: Json | str  # text only where it is not a JSON object, as a model may have written it


@dataclass(frozen=True)
class ConversationMessage:
    """One message of a chat."""

    role: str  # system, user, assistant, tool, or another that the model's template names
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's message answers
    name: str = ""
    path: str = field(default="messages", compare=False)  # its place in the request's body
    template_fields: Json = field(default_factory=dict)  # fields that only one family's template reads


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. If it is `strict`, a grammar holds its arguments to `parameters`."""

    name: str
    description: str
    parameters: Json
    strict: bool = False

    def as_function(self) -> Json:
        """Return the tool in the form that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolbox:
    """A request's tools, with its `tool_choice` and `parallel_tool_calls`."""

    tools: tuple[Tool, ...] = ()
    required: bool = False  # the reply must call one
    only: frozenset[str] | None = None  # the reply may call no other
    parallel: bool = True

    @property
    def allowed(self) -> list[Tool]:
        """The tools that the reply may call."""
        return [tool for tool in self.tools if self.only is None or tool.name in self.only]


@dataclass(frozen=True)
class Reasoning:
    """Whether, and how much, the model should reason before it answers."""

    effort: str | None = None  # "none" turns it off; None leaves it to the model
    required: bool = False  # a model that cannot comply refuses the request
    budget: int | None = None  # the most tokens that the reasoning may take


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation, which the model's chat template turns into text."""

    messages: Sequence[ConversationMessage]
    toolbox: Toolbox = Toolbox()
    schema: Json | None = None  # the JSON schema of the answer
    reasoning: Reasoning = Reasoning()
    continued: bool = False  # the reply goes on from the last message, which is the assistant's
    variables: Json = field(default_factory=dict)  # the chat template's keyword arguments
    add_generation_prompt: bool = True  # the prompt ends by opening the assistant's turn, unless it is `continued`


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Constraint:
    """A structured-output constraint, which the text of the answer must match."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema, a regular expression, a list of texts, or a grammar in GBNF or Lark
    field: str  # the request's field to blame if it cannot be enforced


@dataclass(frozen=True)
class Generation:
    """A request to generate `n` choices for each of its prompts."""

    prompts: Sequence[Prompt]
    max_tokens: int | None = None  # None: the model's default, or as many as the context has room for
    sampling: Mapping[str, Any] = field(default_factory=dict)  # those fields of `Sampling` that the caller gave
    n: int = 1  # choices for each prompt
    stop: tuple[str, ...] = ()
    echo: bool = False
    ignore_eos: bool = False
    cache_salt: str = ""
    stream: bool = False
    cap_max_tokens: bool = False  # lower `max_tokens` to the room that the context has, instead of refusing it
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False  # the text keeps the stop string or token that ended it
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # by default a text gets them, and a chat's template writes its own
    constraint: Constraint | None = None
    prediction: str = ""  # what every choice is expected to say; it serves only as a source of drafts
    # Choices without a `seed` derive theirs from this, so that they sample the same tokens wherever they resume.
    entropy: int = field(default_factory=lambda: secrets.randbits(63), compare=False)

    @property
    def choices(self) -> int:
        """The number of choices in the whole reply."""
        return len(self.prompts) * self.n

    @property
    def longest_prompt_characters(self) -> int:
        """The length of the longest prompt's text, or of its messages' contents. Token ids count as none."""
        texts = (prompt for prompt in self.prompts if not isinstance(prompt, list))
        lengths = (len(text) if isinstance(text, str) else sum(len(m.content) for m in text.messages) for text in texts)
        return max(lengths, default=0)

    @property
    def is_plain_completion(self) -> bool:
        """Whether this is one choice that needs neither a chat template nor a grammar."""
        return self.choices == 1 and self.constraint is None and not isinstance(self.prompts[0], Chat)


class TokenScore(NamedTuple):
    """A token's log-probability, with the most likely tokens at its position in `top`."""

    bytes: bytes
    logprob: float | None  # nothing predicts a prompt's first token
    top: tuple["TokenScore", ...] = ()
    shown: bool = True  # whether the token appears in the choice's text

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="backslashreplace")


class PartKind(Enum):
    """What a part of a reply holds: the answer's text, reasoning, or a tool call."""

    TEXT = "text"
    REASONING = "reasoning"
    CALL = "call"


@dataclass
class ReplyPart:
    """A run of a reply's text that is all of one kind."""

    kind: PartKind
    text: str  # for a call, its arguments in JSON
    name: str = ""  # the tool, in the part that begins a call; a part without one goes on with the last call

    def append_to(self, parts: list["ReplyPart"]) -> None:
        """Add this part to a list, merged into the last part if it continues that. An empty part is dropped."""
        if parts and parts[-1].kind is self.kind and not self.name:
            parts[-1].text += self.text
        elif self.text or self.name:
            parts.append(self)


class Ending(StrEnum):
    """A choice's finish reason. The values are OpenAI's."""

    STOP = "stop"
    LENGTH = "length"
    CALLS = "tool_calls"


@dataclass
class Choice:
    """What is new in one of a reply's choices since the previous delta."""

    index: int
    parts: list[ReplyPart] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    ending: Ending | None = None
    stop: str | None = None  # the stop string that ended it
    stop_token: int | None = None  # the token of `stop_token_ids` that ended it
    scored_prompt_tokens: int = 0  # of `scores`, those that the engine gave for the prompt
    cached_tokens: int | None = None  # of the prompt; in the choice's first delta only
    accepted_drafts: int = 0  # of `tokens`, those that speculation guessed
    rejected_drafts: int = 0  # the draft tokens that are no part of the choice

    def text(self, kind: PartKind = PartKind.TEXT) -> str:
        """Return the joined text of the parts of one kind."""
        return "".join(part.text for part in self.parts if part.kind is kind)

    def extend(self, later: "Choice") -> None:
        """Append what the next delta has of this choice."""
        for part in later.parts:
            part.append_to(self.parts)
        self.tokens += later.tokens
        self.scores += later.scores
        self.scored_prompt_tokens += later.scored_prompt_tokens
        self.accepted_drafts += later.accepted_drafts
        self.rejected_drafts += later.rejected_drafts
        self.ending = later.ending
        self.stop = later.stop
        self.stop_token = later.stop_token


@dataclass(frozen=True)
class Usage:
    """The token counts of a reply, summed over its choices."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # included in `completion_tokens`
    accepted_drafts: int = 0  # included too
    rejected_drafts: int = 0  # not included


@dataclass(frozen=True)
class Delta:
    """The next piece of a reply."""

    replica: str  # the group that began the reply
    usage: Usage  # so far
    choices: list[Choice]
    last: bool
    omitted: tuple[str, ...] = ()  # the paths of what the chat template left out, or the model has no use for
    weights: WeightsIdentity | None = None  # those that the reply comes from; in its first delta only
    adapter_key: str | None = None  # of the adapter that it comes from; beside `weights` only
    timing: ReplyTiming | None = None  # in its last delta, and in those of a stream that have news of it

    @classmethod
    def joined(cls, deltas: Sequence["Delta"]) -> "Delta":
        """Return one delta that holds a whole reply. The choices of `deltas` are used up."""
        choices: dict[int, Choice] = {}
        for delta in deltas:
            for choice in delta.choices:
                if (earlier := choices.setdefault(choice.index, choice)) is not choice:
                    earlier.extend(choice)
        in_order = [choices[index] for index in sorted(choices)]
        return replace(deltas[0], usage=deltas[-1].usage, choices=in_order, last=True, timing=deltas[-1].timing)


@dataclass
class ChoiceProgress:
    """What the gateway has received of one choice."""

    tokens: list[int] = field(default_factory=list)
    scored_prompt_tokens: int = 0
    cached_tokens: int | None = None
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    finished: bool = False


@dataclass
class ReplyProgress:
    """What the gateway has received of a reply, which is all that another deployment needs to continue it."""

    choices: dict[int, ChoiceProgress] = field(default_factory=dict)  # by index; only those that have begun
    weights: WeightsIdentity | None = None
    adapter_key: str | None = None

    def add(self, delta: Delta) -> None:
        self.weights = self.weights or delta.weights
        self.adapter_key = self.adapter_key or delta.adapter_key
        for choice in delta.choices:
            if (progress := self.choices.get(choice.index)) is None:
                progress = self.choices[choice.index] = ChoiceProgress(cached_tokens=choice.cached_tokens)
            progress.tokens += choice.tokens
            progress.scored_prompt_tokens += choice.scored_prompt_tokens
            progress.accepted_drafts += choice.accepted_drafts
            progress.rejected_drafts += choice.rejected_drafts
            progress.finished = choice.ending is not None


@dataclass(frozen=True)
class KeepAlive:
    """A keep-alive: a streamed request has passed every check, but has had nothing to send for a while."""

    replica: str | None  # None while its model loads
    omitted: tuple[str, ...] = ()


class Interruption:
    """The gateway's note to its own monitor that a reply has lost its deployment, and will go on at another."""


@dataclass
class ContextOverflow(ApiError):
    """A prompt that does not fit. Clients act on the wording, so a protocol may write its own from the numbers."""

    max_length: int = 0
    prompt_tokens: int = 0
    counted_all: bool = True  # otherwise the prompt has more tokens than that

    @classmethod
    def of(cls, field: str, max_length: int, prompt_tokens: int, numbers: str) -> "ContextOverflow":
        return cls(
            status=400,
            code="context_length_exceeded",
            message=f"This model's maximum context length is {max_length} tokens, but {numbers}.",
            field=field,
            max_length=max_length,
            prompt_tokens=prompt_tokens,
        )

    @classmethod
    def uncounted(cls, field: str, max_length: int, at_least: int) -> "ContextOverflow":
        return replace(cls.of(field, max_length, at_least, "the prompt has far more"), counted_all=False)
