"""Anthropic's messages, and their translation into a `Generation`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from cluster.errors import ApiError, invalid
from cluster.http.protocols import fields
from cluster.http.protocols.fields import MANY, TOOLS, Count, Object
from cluster.http.protocols.unsupported import IN_A_GENERATION, unless_empty
from cluster.http.tolerance import Skipped, Tolerant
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

_ATTRIBUTION = "x-anthropic-billing-header"
_HOSTED = "web_search|web_fetch|code_execution|advisor|tool_search_tool_regex|tool_search_tool_bm25"


class TextBlock(Tolerant):
    type: Literal["text"]
    text: str


class ToolReference(Tolerant):
    """What a client's tool search has found. The model already has every tool, so the name is enough."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class ThinkingBlock(Tolerant):
    type: Literal["thinking"]
    thinking: str


class HostedBlock(Skipped):
    """What Anthropic's own servers added to an earlier reply: encrypted reasoning, and the work of hosted tools."""

    type: Annotated[str, StringConstraints(pattern=r"^(redacted_thinking|(server|mcp)_tool_use|\w{1,40}_tool_result)$")]


class ToolUseBlock(Tolerant):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Tolerant):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[TextBlock | ToolReference], MANY] = ""
    is_error: bool = False


Block = TextBlock | ThinkingBlock | HostedBlock | ToolUseBlock | ToolResultBlock
_OWN_BLOCKS = {"system": (), "user": ("tool_result",), "assistant": ("thinking", "tool_use")}


class Turn(Tolerant):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[Block], MANY]

    unsupported = unless_empty("tool_calls")

    def messages(self, path: str) -> Iterator[ConversationMessage]:
        """Each tool result is a message of its own, before the rest of the turn."""
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for index, block in enumerate(blocks):
            where = f"{path}.content.{index}"
            if not (isinstance(block, TextBlock | HostedBlock) or block.type in _OWN_BLOCKS[self.role]):
                raise invalid(where, f"{where}: a {block.type} block does not belong to the role {self.role}.")
            if isinstance(block, ToolResultBlock):
                result = ("Error: " if block.is_error else "") + fields.joined(block.content)
                yield ConversationMessage("tool", result, call_id=block.tool_use_id, path=where)
        if not blocks or not all(isinstance(block, ToolResultBlock) for block in blocks):
            yield ConversationMessage(
                role=self.role,
                content=fields.joined([block for block in blocks if isinstance(block, TextBlock)]),
                reasoning="\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
                calls=tuple(Call(use.id, use.name, use.input) for use in blocks if isinstance(use, ToolUseBlock)),
                path=path,
            )


class AnthropicTool(Tolerant):
    type: Literal["custom"] = "custom"
    name: fields.ToolName
    description: str = ""
    input_schema: Object
    input_examples: Annotated[list[Object], TOOLS] = []
    strict: bool = False

    def tool(self) -> Tool:
        examples = f"\n\nExamples of its input: {as_json(self.input_examples)}" if self.input_examples else ""
        return Tool(self.name, self.description + examples, self.input_schema, self.strict)


class AnthropicHostedTool(Skipped):
    """One that Anthropic's own servers would run. The model is not told of it."""

    type: Annotated[str, StringConstraints(pattern=rf"^({_HOSTED})(_[0-9]{{8}})?$")]


class ToolChoice(Tolerant):
    type: Literal["auto", "none", "any", "tool"]
    name: fields.ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Tolerant):
    type: Literal["disabled", "enabled", "adaptive"]
    budget_tokens: int | None = Field(default=None, ge=1, le=1 << 20)


class OutputFormat(Tolerant):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(Tolerant):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "medium"
    format: OutputFormat | None = None


class CountBody(fields.ModelBody):
    messages: Annotated[list[Turn], MANY, Field(min_length=1)]
    system: str | Annotated[list[TextBlock], MANY] = ""
    tools: Annotated[list[AnthropicTool | AnthropicHostedTool], TOOLS] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Object = {}

    names = {"response_format": "output_config.format", "reasoning_effort": "thinking"}

    def dropped(self) -> list[str]:
        first = self.system[0].text if isinstance(self.system, list) and self.system else self.system
        return [f"system.{_ATTRIBUTION}"] if str(first).startswith(f"{_ATTRIBUTION}:") else []

    def chat(self) -> Chat:
        messages = [ConversationMessage("system", system, path="system")] if (system := self._system()) else []
        messages += (each for index, turn in enumerate(self.messages) for each in turn.messages(f"messages.{index}"))
        thinking, last = self.thinking, messages[-1]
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
        """Claude Code begins with a line for Anthropic's billing. It varies, and would defeat the prefix cache."""
        text = fields.joined(self.system)
        return text.partition("\n")[2].lstrip("\n") if self.dropped() else text

    def _toolbox(self) -> Toolbox:
        tools, choice = [tool.tool() for tool in self.tools if isinstance(tool, AnthropicTool)], self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise invalid("tool_choice.name", "tool_choice.name goes with the type tool, and only there.")
        if choice.name:
            return fields.toolbox(tools, "required", [choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return fields.toolbox(tools, mode, None, not choice.disable_parallel_tool_use)


class MessagesBody(CountBody, fields.GenerationBody):
    max_tokens: Count
    stop_sequences: fields.Stops = []

    unsupported = IN_A_GENERATION

    def generation(self, tenant: str) -> Generation:
        """The protocol requires `max_tokens`, and its clients ask for what Anthropic's models could give."""
        generation = self._generation(tenant, [self.chat()], self.max_tokens)
        return replace(generation, stop=tuple(self.stop_sequences), cap_max_tokens=True)

    def in_own_words(self, error: ApiError) -> ApiError:
        """Clients shorten their conversation when they read this wording, by the difference of its numbers."""
        if not isinstance(error, ContextOverflow):
            return super().in_own_words(error)
        most = min(error.max_length, error.prompt_tokens - 1)  # the reply needs one token
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum"
        return invalid(None, message if error.counted_all else f"{message} (counting stopped there)", error.code)
