"""The bodies of Anthropic's messages, and their translation into a `Generation`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from cluster.errors import ApiError, invalid
from cluster.http.protocols import fields
from cluster.http.protocols.fields import MESSAGE_LIST, TOOL_LIST, Count, Object
from cluster.http.protocols.unsupported import IN_A_GENERATION, unless_empty
from cluster.http.tolerance import SkippedObject, TolerantObject
from cluster.serving.messages import (
    Call,
    Chat,
    ContextOverflow,
    ConversationMessage,
    Generation,
    Json,
    Reasoning,
    Tool,
    Toolbox,
)
from cluster.serving.parsers.history import as_json

_BILLING_LINE = "x-anthropic-billing-header"
_HOSTED_TOOLS = "web_search|web_fetch|code_execution|advisor|tool_search_tool_regex|tool_search_tool_bm25"


class TextBlock(TolerantObject):
    """Text in a turn, a tool result or the system prompt."""

    type: Literal["text"]
    text: str


class ToolReference(TolerantObject):
    """A tool that a client's tool search has found. The model already has every tool, so the name is enough."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class ThinkingBlock(TolerantObject):
    """The reasoning of an earlier reply."""

    type: Literal["thinking"]
    thinking: str


class HostedBlock(SkippedObject):
    """A block that Anthropic's own servers added to an earlier reply, which is ignored.

    It holds encrypted reasoning, or the work of a hosted tool.
    """

    type: Annotated[str, StringConstraints(pattern=r"^(redacted_thinking|(server|mcp)_tool_use|\w{1,40}_tool_result)$")]


class ToolUseBlock(TolerantObject):
    """A tool call in an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(TolerantObject):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[TextBlock | ToolReference], MESSAGE_LIST] = ""
    is_error: bool = False


ContentBlock = TextBlock | ThinkingBlock | HostedBlock | ToolUseBlock | ToolResultBlock
_BLOCK_TYPES_BY_ROLE = {"system": (), "user": ("tool_result",), "assistant": ("thinking", "tool_use")}
"""The blocks that a role may hold, besides the text and hosted blocks that any role may."""


class Turn(TolerantObject):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[ContentBlock], MESSAGE_LIST]

    unsupported = unless_empty("tool_calls")

    def messages(self, path: str) -> Iterator[ConversationMessage]:
        """Translate the turn. Each tool result becomes a message of its own, before the rest of the turn."""
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for index, block in enumerate(blocks):
            block_path = f"{path}.content.{index}"
            if not (isinstance(block, TextBlock | HostedBlock) or block.type in _BLOCK_TYPES_BY_ROLE[self.role]):
                raise invalid(
                    block_path, f"{block_path}: a {block.type} block does not belong to the role {self.role}."
                )
            if isinstance(block, ToolResultBlock):
                result = fields.join_text(block.content)
                if block.is_error:
                    result = f"Error: {result}"
                yield ConversationMessage(role="tool", content=result, call_id=block.tool_use_id, path=block_path)
        if not blocks or not all(isinstance(block, ToolResultBlock) for block in blocks):
            tool_uses = [block for block in blocks if isinstance(block, ToolUseBlock)]
            yield ConversationMessage(
                role=self.role,
                content=fields.join_text([block for block in blocks if isinstance(block, TextBlock)]),
                reasoning="\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
                calls=tuple(Call(id=use.id, name=use.name, arguments=use.input) for use in tool_uses),
                path=path,
            )


class AnthropicTool(TolerantObject):
    """A tool that the model may call, and that the client runs."""

    type: Literal["custom"] = "custom"
    name: fields.ToolName
    description: str = ""
    input_schema: Object
    input_examples: Annotated[list[Object], TOOL_LIST] = []
    strict: bool = False

    def tool(self) -> Tool:
        examples = f"\n\nExamples of its input: {as_json(self.input_examples)}" if self.input_examples else ""
        return Tool(
            name=self.name, description=self.description + examples, parameters=self.input_schema, strict=self.strict
        )


class AnthropicHostedTool(SkippedObject):
    """A tool that Anthropic's own servers would run. The model is not told of it."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED_TOOLS})(_[0-9]{{8}})?$")]


class ToolChoice(TolerantObject):
    """Whether the model may or must call a tool. `name` goes with the type `tool`."""

    type: Literal["auto", "none", "any", "tool"]
    name: fields.ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(TolerantObject):
    """Whether the model reasons before it answers, and for how many tokens at most."""

    type: Literal["disabled", "enabled", "adaptive"]
    budget_tokens: int | None = Field(default=None, ge=1, le=1 << 20)


class OutputFormat(TolerantObject):
    """A JSON schema that the answer must match."""

    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(TolerantObject):
    """The effort of the reasoning, and the format of the answer."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] = "medium"
    format: OutputFormat | None = None


class CountBody(fields.ModelBody):
    """The fields of a messages request that decide its prompt."""

    messages: Annotated[list[Turn], MESSAGE_LIST, Field(min_length=1)]
    system: str | Annotated[list[TextBlock], MESSAGE_LIST] = ""
    tools: Annotated[list[AnthropicTool | AnthropicHostedTool], TOOL_LIST] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Object = {}

    field_names = {"response_format": "output_config.format", "reasoning_effort": "thinking"}

    def dropped_parts(self) -> list[str]:
        return [f"system.{_BILLING_LINE}"] if self._has_billing_line() else []

    def chat(self) -> Chat:
        """Translate the conversation. If the assistant has the last turn and calls no tool, the reply continues it."""
        messages = []
        if system := self._system():
            messages.append(ConversationMessage(role="system", content=system, path="system"))
        for index, turn in enumerate(self.messages):
            messages.extend(turn.messages(f"messages.{index}"))
        last = messages[-1]
        thinking = self.thinking
        effort = "none" if thinking.type == "disabled" else self.output_config.effort
        budget = thinking.budget_tokens if effort != "none" else None
        output_format = self.output_config.format or self.output_format
        return Chat(
            messages,
            toolbox=self._toolbox(),
            schema=output_format.definition if output_format else None,
            reasoning=Reasoning(effort, required=thinking.type == "enabled", budget=budget),
            continued=last.role == "assistant" and not last.calls,
            variables=self.chat_template_kwargs,
        )

    def _system(self) -> str:
        """Return the system prompt without Claude Code's billing line, which varies and would defeat prefix caching."""
        text = fields.join_text(self.system)
        return text.partition("\n")[2].lstrip("\n") if self._has_billing_line() else text

    def _has_billing_line(self) -> bool:
        if isinstance(self.system, str):
            return self.system.startswith(f"{_BILLING_LINE}:")
        return bool(self.system) and self.system[0].text.startswith(f"{_BILLING_LINE}:")

    def _toolbox(self) -> Toolbox:
        tools = [tool.tool() for tool in self.tools if isinstance(tool, AnthropicTool)]
        choice = self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise invalid("tool_choice.name", "tool_choice.name goes with the type tool, and only there.")
        if choice.name:
            return fields.build_toolbox(tools, mode="required", only=[choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return fields.build_toolbox(tools, mode=mode, only=None, parallel=not choice.disable_parallel_tool_use)


class MessagesBody(CountBody, fields.GenerationBody):
    """A request for the assistant's next turn in a conversation."""

    max_tokens: Count
    stop_sequences: fields.Stops = []

    unsupported = IN_A_GENERATION

    def generation(self, tenant: str) -> Generation:
        """Translate the body, and let `max_tokens` be lowered to what the context has room for.

        The protocol requires that field, and its clients ask for as much as Anthropic's models could give.
        """
        generation = self._generation(tenant, [self.chat()], self.max_tokens)
        return replace(generation, stop=tuple(self.stop_sequences), cap_max_tokens=True)

    def translate_error(self, error: ApiError) -> ApiError:
        """Word a context overflow as Anthropic does.

        Clients that read this wording shorten their conversation by the difference of its two numbers.
        """
        if not isinstance(error, ContextOverflow):
            return super().translate_error(error)
        max_prompt_tokens = min(error.max_length, error.prompt_tokens - 1)  # The reply needs one token.
        message = f"prompt is too long: {error.prompt_tokens} tokens > {max_prompt_tokens} maximum"
        if not error.counted_all:
            message += " (counting stopped there)"
        return invalid(None, message, error.code)
