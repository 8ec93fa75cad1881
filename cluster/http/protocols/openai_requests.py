"""OpenAI's completions and chat completions, and their translation into a `Generation`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from cluster.errors import invalid
from cluster.http.protocols import fields
from cluster.http.protocols.constraints import Constrainable
from cluster.http.protocols.fields import MANY, TOOLS, Count, MaxTokens, Object, Stop, Stops, Tokens, TopCount
from cluster.http.protocols.unsupported import unless_empty
from cluster.http.tolerance import Tolerant
from cluster.serving import limits
from cluster.serving.messages import Call, Chat, Constraint, ConversationMessage, Generation, Json, Prompt, Toolbox

TokenKey = Annotated[str, StringConstraints(pattern=r"^-?[0-9]{1,10}$")]
Role = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_]{1,64}$")]
PROMPTS = Field(min_length=1, max_length=limits.CHOICES, fail_fast=True)


class StreamOptions(Tolerant):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainFormat(Tolerant):
    type: Literal["text", "json_object"]

    unsupported = unless_empty("schema json_schema")

    def constraint(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Tolerant):
    name: str = ""
    description: str = ""
    definition: Object = Field(alias="schema")
    strict: bool = True  # a schema is enforced either way


class SchemaFormat(Tolerant):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def constraint(self) -> Json:
        return self.json_schema.definition


class OpenAIBody(fields.GenerationBody, Constrainable):
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=limits.BIASES)
    stop: Stop | Stops = []

    def _generation(self, tenant: str, prompts: Sequence[Prompt], max_tokens: int | None) -> Generation:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return replace(super()._generation(tenant, prompts, max_tokens), stop=stop)

    def _sampling(self) -> Json:
        return super()._sampling() | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}


class ChoicesBody(OpenAIBody):
    n: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    stream_options: StreamOptions = StreamOptions()
    response_format: PlainFormat | SchemaFormat = PlainFormat(type="text")
    return_token_ids: bool = False
    add_special_tokens: bool | None = None

    def _generation(self, tenant: str, prompts: Sequence[Prompt], max_tokens: int | None) -> Generation:
        if len(prompts) * self.n > limits.CHOICES:
            raise invalid("n", f"n times the number of prompts is over the limit of {limits.CHOICES}.")
        return replace(
            super()._generation(tenant, prompts, max_tokens),
            n=self.n,
            add_special_tokens=self.add_special_tokens,
            constraint=self.constraint("response_format", has_format=self.response_format.type != "text"),
        )


class CompletionBody(ChoicesBody):
    prompt: str | Tokens | Annotated[list[str], PROMPTS] | Annotated[list[Tokens], PROMPTS]
    max_tokens: int = Field(16, ge=fields.FILL_THE_CONTEXT, lt=2**31)
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Count | None = None

    def generation(self, tenant: str) -> Generation:
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "best_of is supported only where it equals n.", "unsupported_parameter")
        if not (self.max_tokens or self.echo):
            raise invalid("max_tokens", "max_tokens may be 0 only with echo.")
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        generation = replace(self._generation(tenant, prompts, self.max_tokens), echo=self.echo)
        if (schema := self.response_format.constraint()) is None:
            return generation
        return replace(generation, constraint=Constraint("json", schema, "response_format"))

    def _sampling(self) -> Json:
        return super()._sampling() | {"logprobs": self.logprobs}


class TextPart(Tolerant):
    type: Literal["text"]
    text: str


class ThinkingPart(Tolerant):
    """Earlier reasoning, as LangChain keeps Anthropic's and as Mistral's clients send it."""

    type: Literal["thinking"]
    thinking: str | Annotated[list[TextPart], MANY]


class CalledFunction(Tolerant):
    name: str
    arguments: str


class ToolCall(Tolerant):
    type: Literal["function"] = "function"
    id: str
    function: CalledFunction


class ChatMessage(Tolerant):
    role: Role  # the model's deployment knows which roles its template has
    content: str | Annotated[list[TextPart | ThinkingPart], MANY] | None = None
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[ToolCall], TOOLS] = []
    tool_call_id: str = ""

    unsupported = unless_empty("function_call audio images refusal prefix partial tool_responses")

    def message(self, path: str) -> ConversationMessage:
        parts = self.content if isinstance(self.content, list) else []
        texts = self.content if isinstance(self.content, str) else [p for p in parts if isinstance(p, TextPart)]
        thoughts = [fields.joined(part.thinking) for part in parts if isinstance(part, ThinkingPart)]
        # Clients often repeat the same reasoning under several names, so each different text is kept once.
        given = dict.fromkeys((self.reasoning_content, self.reasoning, "\n".join(thoughts)))
        reasoning = "\n".join(filter(None, given))
        for name, wrong, rule in (
            ("role", self.role == "function", "function is not supported; use tools, and the role tool"),
            ("content", self.content is None and self.role != "assistant", "is missing"),
            ("content", thoughts and self.role != "assistant", "may hold thinking only in an assistant's message"),
            ("tool_calls", self.tool_calls and self.role != "assistant", "belongs in an assistant's message"),
            ("reasoning_content", reasoning and self.role != "assistant", "belongs in an assistant's message"),
            (
                "tool_call_id",
                bool(self.tool_call_id) != (self.role == "tool"),
                "goes with the role tool, and only there",
            ),
        ):
            if wrong:
                raise invalid(f"{path}.{name}", f"{path}.{name} {rule}.")
        calls = tuple(Call(c.id, c.function.name, fields.arguments_of(c.function.arguments)) for c in self.tool_calls)
        return ConversationMessage(
            role="system" if self.role == "developer" else self.role,
            content=fields.joined(texts),
            reasoning=reasoning,
            calls=calls,
            call_id=self.tool_call_id,
            name=self.name,
            path=path,
        )


class ChatTool(Tolerant):
    type: Literal["function"]
    function: fields.Function

    unsupported = unless_empty("parameters input_schema strict")  # they belong inside `function`


class ChosenFunction(Tolerant):
    name: fields.ToolName


class ChosenTool(Tolerant):
    type: Literal["function"]
    function: ChosenFunction


class AllowedList(Tolerant):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChosenTool], TOOLS, Field(min_length=1)]


class AllowedTools(Tolerant):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


class Conversation(Tolerant):
    """The fields of a chat that decide its prompt."""

    messages: Annotated[list[ChatMessage], MANY, Field(min_length=1)]
    tools: Annotated[list[ChatTool], TOOLS] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: fields.Effort | None = None
    chat_template_kwargs: Object = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued

    def chat(self, schema: Json | None = None) -> Chat:
        messages = [message.message(f"messages.{index}") for index, message in enumerate(self.messages)]
        if self.continue_final_message and messages[-1].role != "assistant":
            raise invalid("continue_final_message", "continue_final_message needs the assistant's message last.")
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("add_generation_prompt", "add_generation_prompt does not go with continue_final_message.")
        return Chat(
            messages,
            toolbox=self._toolbox(),
            schema=schema,
            reasoning=fields.reasoning(self.reasoning_effort),
            continued=self.continue_final_message,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
        )

    def _toolbox(self) -> Toolbox:
        tools, choice = [tool.function.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, ChosenTool):
            return fields.toolbox(tools, "required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedTools):
            only = [tool.function.name for tool in choice.allowed_tools.tools]
            return fields.toolbox(tools, choice.allowed_tools.mode, only, self.parallel_tool_calls)
        return fields.toolbox(tools, choice, None, self.parallel_tool_calls)


class ChatBody(ChoicesBody, Conversation):
    max_completion_tokens: MaxTokens | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    modalities: Annotated[list[Literal["text"]], MANY] = ["text"]

    def generation(self, tenant: str) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs: true.")
        chat = self.chat(self.response_format.constraint())
        return self._generation(tenant, [chat], self.max_completion_tokens or self.max_tokens)

    def _sampling(self) -> Json:
        return super()._sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}
