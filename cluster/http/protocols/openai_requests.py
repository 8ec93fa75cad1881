"""The bodies of OpenAI's completions and chat completions, and their translation into a `Generation`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from cluster.errors import ApiError, invalid
from cluster.http.protocols import fields
from cluster.http.protocols.constraints import ConstraintFields
from cluster.http.protocols.fields import (
    MESSAGE_LIST,
    TOOL_LIST,
    Count,
    MaxTokens,
    Object,
    Stop,
    Stops,
    TextPart,
    Tokens,
    TopCount,
)
from cluster.http.protocols.prediction import MALFORMED, OptionalPrediction
from cluster.http.protocols.unsupported import unless_empty
from cluster.http.tolerance import TolerantObject
from cluster.serving import limits
from cluster.serving.messages import Call, Chat, Constraint, ConversationMessage, Generation, Json, Prompt, Toolbox

TokenKey = Annotated[str, StringConstraints(pattern=r"^-?[0-9]{1,10}$")]
Role = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_]{1,64}$")]
PROMPT_LIST = Field(min_length=1, max_length=limits.CHOICES, fail_fast=True)


class StreamOptions(TolerantObject):
    """Whether a stream reports token usage: at its end, or also in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainFormat(TolerantObject):
    """An answer in free text, or as any JSON object."""

    type: Literal["text", "json_object"]

    unsupported = unless_empty("schema json_schema")

    def answer_schema(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(TolerantObject):
    """A JSON schema for the answer. It is enforced whether or not `strict` is set."""

    name: str = ""
    description: str = ""
    definition: Object = Field(alias="schema")
    strict: bool = True


class SchemaFormat(TolerantObject):
    """An answer that matches a JSON schema."""

    type: Literal["json_schema"]
    json_schema: NamedSchema

    def answer_schema(self) -> Json:
        return self.json_schema.definition


class OpenAIBody(fields.GenerationBody, ConstraintFields):
    """The fields that all of OpenAI's generating routes share."""

    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=limits.BIASES)
    stop: Stop | Stops = []

    def _generation(self, tenant: str, prompts: Sequence[Prompt], max_tokens: int | None) -> Generation:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return replace(super()._generation(tenant, prompts, max_tokens), stop=stop)

    def _sampling(self) -> Json:
        return super()._sampling() | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}


class ChoicesBody(OpenAIBody):
    """The fields that completions and chat completions share. Both reply with a list of choices."""

    n: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    stream_options: StreamOptions = StreamOptions()
    response_format: PlainFormat | SchemaFormat = PlainFormat(type="text")
    return_token_ids: bool = False
    add_special_tokens: bool | None = None
    prediction: OptionalPrediction = None

    hints = ("prediction",)

    def dropped_parts(self) -> list[str]:
        return ["prediction"] if self.prediction is MALFORMED else []

    def _generation(self, tenant: str, prompts: Sequence[Prompt], max_tokens: int | None) -> Generation:
        if len(prompts) * self.n > limits.CHOICES:
            raise invalid("n", f"n times the number of prompts is over the limit of {limits.CHOICES}.")
        return replace(
            super()._generation(tenant, prompts, max_tokens),
            n=self.n,
            add_special_tokens=self.add_special_tokens,
            prediction=self.prediction.text() if self.prediction else "",
            constraint=self.constraint("response_format", has_format=self.response_format.type != "text"),
        )


class CompletionBody(ChoicesBody):
    """A request to continue one prompt or several, each given as text or as token ids."""

    prompt: str | Tokens | Annotated[list[str], PROMPT_LIST] | Annotated[list[Tokens], PROMPT_LIST]
    max_tokens: int = Field(16, ge=fields.FILL_THE_CONTEXT, lt=2**31)
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Count | None = None

    def generation(self, tenant: str) -> Generation:
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "best_of is supported only where it equals n.", "unsupported_parameter")
        if not (self.max_tokens or self.echo):
            raise invalid("max_tokens", "max_tokens may be 0 only with echo.")
        generation = replace(self._generation(tenant, self._prompts(), self.max_tokens), echo=self.echo)
        if (schema := self.response_format.answer_schema()) is None:
            return generation
        return replace(generation, constraint=Constraint("json", schema, "response_format"))

    def _prompts(self) -> list[Any]:
        """Return `prompt` as a list of prompts. A list of token ids is one prompt."""
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return list(self.prompt)
        return [self.prompt]

    def _sampling(self) -> Json:
        return super()._sampling() | {"logprobs": self.logprobs}


class ThinkingPart(TolerantObject):
    """Earlier reasoning, as LangChain keeps Anthropic's and as Mistral's clients send it."""

    type: Literal["thinking"]
    thinking: str | Annotated[list[TextPart], MESSAGE_LIST]


class CalledFunction(TolerantObject):
    """The function of an earlier tool call, with its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(TolerantObject):
    """A tool call in an earlier reply."""

    type: Literal["function"] = "function"
    id: str
    function: CalledFunction

    def call(self) -> Call:
        return Call(id=self.id, name=self.function.name, arguments=fields.parse_arguments(self.function.arguments))


class ChatMessage(TolerantObject):
    """One message of a conversation."""

    role: Role  # the model's deployment knows which roles its template has
    content: str | Annotated[list[TextPart | ThinkingPart], MESSAGE_LIST] | None = None
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[ToolCall], TOOL_LIST] = []
    tool_call_id: str = ""

    unsupported = unless_empty("function_call audio images refusal prefix partial tool_responses")

    def message(self, path: str) -> ConversationMessage:
        """Check the message and translate it. `path` is its place in the body, for errors."""
        reasoning = self._reasoning()
        self._check_fields_suit_role(path, has_reasoning=bool(reasoning))
        return ConversationMessage(
            role="system" if self.role == "developer" else self.role,
            content=self._text(),
            reasoning=reasoning,
            calls=tuple(tool_call.call() for tool_call in self.tool_calls),
            call_id=self.tool_call_id,
            name=self.name,
            path=path,
        )

    def _text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return fields.join_text([part for part in self.content or () if isinstance(part, TextPart)])

    def _thinking_parts(self) -> list[ThinkingPart]:
        if not isinstance(self.content, list):
            return []
        return [part for part in self.content if isinstance(part, ThinkingPart)]

    def _reasoning(self) -> str:
        """Join the reasoning from all fields. Clients often repeat it under several names, so a text is kept once."""
        thinking = "\n".join(fields.join_text(part.thinking) for part in self._thinking_parts())
        distinct_texts = dict.fromkeys((self.reasoning_content, self.reasoning, thinking))
        return "\n".join(text for text in distinct_texts if text)

    def _check_fields_suit_role(self, path: str, has_reasoning: bool) -> None:
        def refusal(field: str, rule: str) -> ApiError:
            return invalid(f"{path}.{field}", f"{path}.{field} {rule}.")

        if self.role == "function":
            raise refusal("role", "function is not supported; use tools, and the role tool")
        if self.role != "assistant":
            if self.content is None:
                raise refusal("content", "is missing")
            if self._thinking_parts():
                raise refusal("content", "may hold thinking only in an assistant's message")
            if self.tool_calls:
                raise refusal("tool_calls", "belongs in an assistant's message")
            if has_reasoning:
                raise refusal("reasoning_content", "belongs in an assistant's message")
        if bool(self.tool_call_id) != (self.role == "tool"):
            raise refusal("tool_call_id", "goes with the role tool, and only there")


class ChatTool(TolerantObject):
    """A tool that the model may call."""

    type: Literal["function"]
    function: fields.Function

    unsupported = unless_empty("parameters input_schema strict")  # they belong inside `function`


class ChosenFunction(TolerantObject):
    """The name of a function in `tools`."""

    name: fields.ToolName


class ChosenTool(TolerantObject):
    """One tool that a tool choice names."""

    type: Literal["function"]
    function: ChosenFunction


class AllowedList(TolerantObject):
    """The tools that may be called, and whether a call is required."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[ChosenTool], TOOL_LIST, Field(min_length=1)]


class AllowedTools(TolerantObject):
    """A tool choice that limits calls to some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


class Conversation(TolerantObject):
    """The fields of a chat that decide its prompt."""

    messages: Annotated[list[ChatMessage], MESSAGE_LIST, Field(min_length=1)]
    tools: Annotated[list[ChatTool], TOOL_LIST] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: fields.Effort | None = None
    chat_template_kwargs: Object = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued

    def chat(self, schema: Json | None = None) -> Chat:
        """Translate the conversation. `schema` is the JSON schema that the answer must match, if any."""
        messages = [message.message(f"messages.{index}") for index, message in enumerate(self.messages)]
        if self.continue_final_message and messages[-1].role != "assistant":
            raise invalid("continue_final_message", "continue_final_message needs the assistant's message last.")
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("add_generation_prompt", "add_generation_prompt does not go with continue_final_message.")
        return Chat(
            messages,
            toolbox=self._toolbox(),
            schema=schema,
            reasoning=fields.reasoning_for(self.reasoning_effort),
            continued=self.continue_final_message,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
        )

    def _toolbox(self) -> Toolbox:
        tools = [tool.function.tool() for tool in self.tools]
        choice = self.tool_choice
        if isinstance(choice, ChosenTool):
            return fields.build_toolbox(tools, mode="required", only=[choice.function.name], parallel=False)
        if isinstance(choice, AllowedTools):
            only = [tool.function.name for tool in choice.allowed_tools.tools]
            return fields.build_toolbox(
                tools, mode=choice.allowed_tools.mode, only=only, parallel=self.parallel_tool_calls
            )
        return fields.build_toolbox(tools, mode=choice, only=None, parallel=self.parallel_tool_calls)


class ChatBody(ChoicesBody, Conversation):
    """A request for the assistant's next message in a conversation."""

    max_completion_tokens: MaxTokens | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    modalities: Annotated[list[Literal["text"]], MESSAGE_LIST] = ["text"]

    def generation(self, tenant: str) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs: true.")
        chat = self.chat(self.response_format.answer_schema())
        return self._generation(tenant, [chat], self.max_completion_tokens or self.max_tokens)

    def _sampling(self) -> Json:
        return super()._sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}
