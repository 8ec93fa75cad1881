"""OpenAI's Responses, without stored state, and their translation into a `Generation`."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from cluster.errors import invalid
from cluster.http.protocols import fields
from cluster.http.protocols.fields import MANY, TOOLS, MaxTokens, Object
from cluster.http.protocols.openai_requests import NamedSchema, OpenAIBody, PlainFormat
from cluster.http.protocols.responses_tools import AnyTool, FlatTools, HostedItem, custom_arguments, flat_name
from cluster.http.protocols.unsupported import at_any_value, unless_empty
from cluster.http.tolerance import Tolerant
from cluster.serving.messages import Call, Chat, ConversationMessage, Generation, Json, Toolbox

_LOGPROBS = "message.output_text.logprobs"


class InputText(Tolerant):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Texts = Annotated[list[InputText], MANY]


class MessageItem(Tolerant):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts

    unsupported = unless_empty("tool_calls")

    def message(self) -> ConversationMessage:
        return ConversationMessage("system" if self.role == "developer" else self.role, fields.joined(self.content))


class ReasoningItem(Tolerant):
    type: Literal["reasoning"]
    summary: Texts = []
    content: Texts = []

    def skipped_as(self) -> str | None:
        """Without text it holds only what another server encrypted."""
        return None if self.summary or self.content else self.type

    def dropped(self) -> list[str]:
        """The summary is used only when the full reasoning is missing."""
        return ["summary"] if self.summary and self.content else []

    def message(self) -> ConversationMessage:
        return ConversationMessage("assistant", reasoning=fields.joined(self.content or self.summary))


class _CallItem(Tolerant):
    call_id: str
    name: str
    namespace: str | None = None

    def _message(self, arguments: Json | str) -> ConversationMessage:
        return ConversationMessage(
            "assistant", calls=(Call(self.call_id, flat_name(self.name, self.namespace), arguments),)
        )


class CallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str

    def message(self) -> ConversationMessage:
        return self._message(fields.arguments_of(self.arguments))


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def message(self) -> ConversationMessage:
        return self._message(custom_arguments(self.input))


class ResultItem(Tolerant):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: str | Texts
    call_id: str = ""
    name: str = ""
    namespace: str | None = None

    def message(self) -> ConversationMessage:
        """A result may answer no call: Codex CLI reports its own events so."""
        name = self.name and flat_name(self.name, self.namespace)
        return ConversationMessage("tool", fields.joined(self.output), call_id=self.call_id, name=name)


Item = MessageItem | ReasoningItem | CallItem | CustomCallItem | ResultItem | HostedItem


class NamedTool(Tolerant):
    type: Literal["function", "custom"]
    name: fields.ToolName
    namespace: fields.ToolName | None = None


class NamedTools(Tolerant):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], TOOLS, Field(min_length=1)]


class TextSchema(NamedSchema):
    type: Literal["json_schema"]

    def constraint(self) -> Json:
        return self.definition


class TextOptions(Tolerant):
    format: PlainFormat | TextSchema = PlainFormat(type="text")


class ReasoningOptions(Tolerant):
    effort: fields.Effort | None = None

    unsupported = at_any_value("enabled max_tokens") | unless_empty("exclude")


class ResponsesBody(OpenAIBody):
    input: str | Annotated[list[Item], MANY, Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Annotated[list[AnyTool], TOOLS] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | NamedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Object = {}
    metadata: Object = {}  # the reply repeats it
    include: Annotated[list[str], MANY] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    names = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    @cached_property
    def flat_tools(self) -> FlatTools:
        return FlatTools(self.tools)

    def dropped(self) -> list[str]:
        """Reasoning comes in the clear, and the rest of what can be included belongs to hosted tools."""
        return ["include"] if self.include else []

    def generation(self, tenant: str) -> Generation:
        if _LOGPROBS in self.include:
            raise invalid("include", f"include does not support {_LOGPROBS}.", "unsupported_parameter")
        chat = Chat(
            self._messages(),
            toolbox=self._toolbox(),
            schema=self.text.format.constraint(),
            reasoning=fields.reasoning(self.reasoning.effort),
            variables=self.chat_template_kwargs,
        )
        constraint = self.constraint("text.format", has_format=chat.schema is not None)
        return replace(self._generation(tenant, [chat], self.max_output_tokens), constraint=constraint)

    def _messages(self) -> list[ConversationMessage]:
        """The assistant's reasoning, text and calls are separate items here, and one message for a template."""
        messages = [ConversationMessage("system", self.instructions, path="instructions")] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, ConversationMessage("user", self.input, path="input")]
        for index, item in enumerate(self.input):
            if isinstance(item, HostedItem) or item.skipped_as():
                continue
            new = replace(item.message(), path=f"input.{index}")
            if messages and new.role == (last := messages[-1]).role == "assistant" and not new.reasoning:
                if not (last.content and new.content):
                    messages[-1] = replace(last, content=last.content + new.content, calls=last.calls + new.calls)
                    continue
            messages.append(new)
        if not messages:
            raise invalid("input", "input holds no text.")
        return messages

    def _toolbox(self) -> Toolbox:
        tools, choice = self.flat_tools.tools, self.tool_choice
        if isinstance(choice, NamedTool):
            return fields.toolbox(tools, "required", self._flat_names([choice]), parallel=False)
        if isinstance(choice, NamedTools):
            return fields.toolbox(tools, choice.mode, self._flat_names(choice.tools), self.parallel_tool_calls)
        return fields.toolbox(tools, choice, None, self.parallel_tool_calls)

    def _flat_names(self, chosen: list[NamedTool]) -> list[str]:
        return [self.flat_tools.resolve(flat_name(tool.name, tool.namespace)) for tool in chosen]
