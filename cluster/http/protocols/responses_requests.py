"""The bodies of OpenAI's Responses, without stored state, and their translation into a `Generation`."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from cluster.errors import invalid
from cluster.http.protocols import fields
from cluster.http.protocols.fields import MESSAGE_LIST, TOOL_LIST, MaxTokens, Object
from cluster.http.protocols.openai_requests import NamedSchema, OpenAIBody, PlainFormat
from cluster.http.protocols.responses_tools import AnyTool, FlatTools, HostedItem, custom_arguments, flat_name
from cluster.http.protocols.unsupported import at_any_value, unless_empty
from cluster.http.tolerance import TolerantObject
from cluster.serving.messages import Call, Chat, ConversationMessage, Generation, Json, Toolbox

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class InputText(TolerantObject):
    """Text in an item whose content comes in parts."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Texts = Annotated[list[InputText], MESSAGE_LIST]


class MessageItem(TolerantObject):
    """One message of a conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts

    unsupported = unless_empty("tool_calls")

    def message(self) -> ConversationMessage:
        role = "system" if self.role == "developer" else self.role
        return ConversationMessage(role=role, content=fields.join_text(self.content))


class ReasoningItem(TolerantObject):
    """The reasoning of an earlier reply."""

    type: Literal["reasoning"]
    summary: Texts = []
    content: Texts = []

    def skipped_as(self) -> str | None:
        """Skip an item without text, which holds only what another server encrypted."""
        return None if self.summary or self.content else self.type

    def dropped_parts(self) -> list[str]:
        """Drop the summary if the full reasoning is there."""
        return ["summary"] if self.summary and self.content else []

    def message(self) -> ConversationMessage:
        return ConversationMessage(role="assistant", reasoning=fields.join_text(self.content or self.summary))


class _CallItem(TolerantObject):
    call_id: str
    name: str
    namespace: str | None = None

    def _message(self, arguments: Json | str) -> ConversationMessage:
        call = Call(id=self.call_id, name=flat_name(self.name, self.namespace), arguments=arguments)
        return ConversationMessage(role="assistant", calls=(call,))


class CallItem(_CallItem):
    """A function call in an earlier reply."""

    type: Literal["function_call"]
    arguments: str

    def message(self) -> ConversationMessage:
        return self._message(fields.parse_arguments(self.arguments))


class CustomCallItem(_CallItem):
    """A call of a custom tool in an earlier reply."""

    type: Literal["custom_tool_call"]
    input: str

    def message(self) -> ConversationMessage:
        return self._message(custom_arguments(self.input))


class ResultItem(TolerantObject):
    """The result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    output: str | Texts
    call_id: str = ""
    name: str = ""
    namespace: str | None = None

    def message(self) -> ConversationMessage:
        """Translate the result. It may answer no call: Codex CLI reports its own events in this way."""
        name = flat_name(self.name, self.namespace) if self.name else ""
        return ConversationMessage(role="tool", content=fields.join_text(self.output), call_id=self.call_id, name=name)


InputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | ResultItem | HostedItem


class NamedTool(TolerantObject):
    """One tool that a tool choice names."""

    type: Literal["function", "custom"]
    name: fields.ToolName
    namespace: fields.ToolName | None = None


class NamedTools(TolerantObject):
    """A tool choice that limits calls to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], TOOL_LIST, Field(min_length=1)]


class TextSchema(NamedSchema):
    """An answer that matches a JSON schema. It is enforced whether or not `strict` is set."""

    type: Literal["json_schema"]

    def answer_schema(self) -> Json:
        return self.definition


class TextOptions(TolerantObject):
    """The format of the answer."""

    format: PlainFormat | TextSchema = PlainFormat(type="text")


class ReasoningOptions(TolerantObject):
    """How much the model reasons before it answers."""

    effort: fields.Effort | None = None

    unsupported = at_any_value("enabled max_tokens") | unless_empty("exclude")


class ResponsesBody(OpenAIBody):
    """A request for a response. Nothing is stored, so `input` must hold the whole conversation."""

    input: str | Annotated[list[InputItem], MESSAGE_LIST, Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Annotated[list[AnyTool], TOOL_LIST] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | NamedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Object = {}
    metadata: Object = {}  # the reply repeats it
    include: Annotated[list[str], MESSAGE_LIST] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    field_names = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    @cached_property
    def flat_tools(self) -> FlatTools:
        return FlatTools(self.tools)

    def dropped_parts(self) -> list[str]:
        """Drop `include`: reasoning is sent unencrypted, and all else that can be included belongs to hosted tools."""
        return ["include"] if self.include else []

    def generation(self, tenant: str) -> Generation:
        if _INCLUDE_LOGPROBS in self.include:
            raise invalid("include", f"include does not support {_INCLUDE_LOGPROBS}.", "unsupported_parameter")
        chat = Chat(
            self._messages(),
            toolbox=self._toolbox(),
            schema=self.text.format.answer_schema(),
            reasoning=fields.reasoning_for(self.reasoning.effort),
            variables=self.chat_template_kwargs,
        )
        constraint = self.constraint("text.format", has_format=chat.schema is not None)
        return replace(self._generation(tenant, [chat], self.max_output_tokens), constraint=constraint)

    def _messages(self) -> list[ConversationMessage]:
        """Translate the input. A reply's reasoning, text and calls are separate items here, and become one message."""
        messages = []
        if self.instructions:
            messages.append(ConversationMessage(role="system", content=self.instructions, path="instructions"))
        if isinstance(self.input, str):
            return [*messages, ConversationMessage(role="user", content=self.input, path="input")]
        for index, item in enumerate(self.input):
            if isinstance(item, HostedItem) or item.skipped_as():
                continue
            new = replace(item.message(), path=f"input.{index}")
            if messages and _is_same_reply(messages[-1], new):
                last = messages[-1]
                messages[-1] = replace(last, content=last.content + new.content, calls=last.calls + new.calls)
            else:
                messages.append(new)
        if not messages:
            raise invalid("input", "input holds no text.")
        return messages

    def _toolbox(self) -> Toolbox:
        tools = self.flat_tools.tools
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return fields.build_toolbox(tools, mode="required", only=self._flat_names([choice]), parallel=False)
        if isinstance(choice, NamedTools):
            only = self._flat_names(choice.tools)
            return fields.build_toolbox(tools, mode=choice.mode, only=only, parallel=self.parallel_tool_calls)
        return fields.build_toolbox(tools, mode=choice, only=None, parallel=self.parallel_tool_calls)

    def _flat_names(self, chosen: list[NamedTool]) -> list[str]:
        return [self.flat_tools.resolve(flat_name(tool.name, tool.namespace)) for tool in chosen]


def _is_same_reply(last: ConversationMessage, new: ConversationMessage) -> bool:
    """Return whether `new` belongs to the assistant's `last` message. Reasoning or a second text begins another."""
    if last.role != "assistant" or new.role != "assistant":
        return False
    return not new.reasoning and not (last.content and new.content)
