"""The shapes of unstreamed replies. Only the OpenAPI document uses them, and tests check the writers against them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from cluster.serving.messages import Ending
from workers.model.pooling import ModelTask


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: NotRequired[str | None]
    code: NotRequired[str]


class Error(TypedDict):
    """A refusal or a failure. OpenAI's shape has `param` and `code`; Anthropic's has the outer `type`."""

    type: NotRequired[Literal["error"]]
    error: ErrorDetails


class ModelCard(TypedDict):
    id: str
    object: NotRequired[Literal["model"]]
    created: NotRequired[int]
    owned_by: NotRequired[str]
    task: ModelTask | None
    max_model_len: int | None
    parent: NotRequired[str | None]


class ModelList(TypedDict):
    """The reply of `/v1/models`."""

    object: Literal["list"]
    data: list[ModelCard]
    has_more: Literal[False]


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class CompletionTokens(ReasoningTokens):
    """The prediction tokens are draft tokens, from any proposer. Rejected ones are not among `completion_tokens`."""

    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: CompletionTokens


class _Choice(TypedDict):
    index: int
    finish_reason: Ending
    stop_reason: NotRequired[str | int]
    token_ids: NotRequired[list[int]]


class _Completion(TypedDict):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None


class Completion(_Completion):
    """The reply of `/v1/completions`."""

    object: Literal["text_completion"]
    choices: list[TextChoice]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class Invocation(TypedDict):
    """A called function, with its arguments as JSON text."""

    name: str
    arguments: str


class ChatCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Invocation


class ChatAnswer(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatCall]]


class ChatChoice(_Choice):
    message: ChatAnswer
    logprobs: ChatLogprobs | None


class ChatCompletion(_Completion):
    """The reply of `/v1/chat/completions`."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class OutputText(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str


class _Output(TypedDict):
    id: str
    status: Literal["completed", "incomplete"]


class TextOutput(_Output):
    type: Literal["message", "reasoning"]
    content: list[OutputText]


class CallOutput(_Output, Invocation):
    type: Literal["function_call"]
    call_id: str
    namespace: NotRequired[str]


class CustomCallOutput(_Output):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: NotRequired[str]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: CachedTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class Response(_Output):
    """The reply of `/v1/responses`. It also repeats the request's options."""

    object: Literal["response"]
    created_at: int
    model: str
    incomplete_details: dict[str, str] | None
    output: list[TextOutput | CallOutput | CustomCallOutput]
    usage: ResponseUsage


class TextContent(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingContent(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class TokenCount(TypedDict):
    """The reply of `/v1/messages/count_tokens`."""

    input_tokens: int


class MessageUsage(TokenCount):
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(TypedDict):
    """The reply of `/v1/messages`."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextContent | ThinkingContent | ToolUseContent]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingEntry(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    """The reply of `/v1/embeddings`."""

    id: str
    object: Literal["list"]
    model: str
    data: list[EmbeddingEntry]
    usage: PoolingUsage


class RankedText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class RankingMeta(TypedDict):
    tokens: TokenCount


class Ranking(TypedDict):
    """The reply of `/v1/rerank`. `meta` is where Cohere's clients look for the usage."""

    id: str
    model: str
    results: list[RankedDocument]
    usage: PoolingUsage
    meta: RankingMeta


class Tokenized(TypedDict):
    """The reply of `/tokenize`."""

    count: int
    max_model_len: int
    tokens: list[int]


class Detokenized(TypedDict):
    """The reply of `/detokenize`."""

    prompt: str


class Health(TypedDict):
    """The reply of `/health`."""

    status: Literal["ok", "unavailable"]
    cause: NotRequired[str]
