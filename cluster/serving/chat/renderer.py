"""Runs a model's Jinja chat template on messages as they are given."""

import inspect
from collections.abc import Sequence
from contextlib import suppress

from jinja2 import TemplateSyntaxError

from cluster.serving import parsers
from cluster.serving.messages import Chat, ConversationMessage, Json, Tool
from cluster.serving.tokenizer import Tokenizer

GREETING = ConversationMessage("user", "Hello")


class TemplateRefused(Exception):
    """The chat template raised an error, or would leave out something essential."""


class TemplateRenderer:
    """Holds a model's chat template, and the tool and reasoning parser that was detected from it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        templates = self._pretrained.chat_template or {}
        sources = (
            list(templates.values()) if isinstance(templates, dict) else [templates]
        )  # a model may have a second one for tools
        self.parser = parsers.detect_parser("".join(sources), tokenizer.added)
        self.source = "".join(sources) or self.parser.template or ""
        self._amended = {source: self.parser.amend_template(source) for source in sources}
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters
        self.reserved_variables = {*parameters, "self", "messages", "conversations"}
        self.syntax_error = next(filter(None, map(self._syntax_error_in, sources)), None)

    def adapt_and_render(self, chat: Chat) -> str:
        """Return the prompt of a chat, after letting the parser adapt its messages and tools to the template."""
        messages, tools = self.parser.adapt_history(list(chat.messages), chat.toolbox.tools)
        return self.render(chat, messages, tools)

    def render(self, chat: Chat, messages: Sequence[ConversationMessage], tools: Sequence[Tool]) -> str:
        """Return the prompt of these messages and tools. The chat gives only the variables and how the prompt ends."""
        conversation = [_as_json(message) for message in messages]
        functions = [tool.as_function() for tool in tools]
        try:
            return self._apply_template(chat, conversation, functions or None)
        except TemplateRefused:
            if not functions:
                with suppress(TemplateRefused):  # a template that was written for tools may loop over them unasked
                    return self._apply_template(chat, conversation, [])
            raise

    def _apply_template(self, chat: Chat, conversation: list[Json], functions: list[Json] | None) -> str:
        try:
            source = self.parser.template or self._amended[self._pretrained.get_chat_template(tools=functions)]
            text: str = self._pretrained.apply_chat_template(
                conversation,
                tools=functions,
                chat_template=source,
                add_generation_prompt=chat.add_generation_prompt and not chat.continued,
                continue_final_message=chat.continued,
                tokenize=False,
                **chat.variables,
            )
        except TemplateSyntaxError as error:
            raise TemplateRefused(f"it has {_describe(error)}") from error
        except Exception as error:  # a template is a program, and may fail in any way on what it did not expect
            raise TemplateRefused(str(error)[:300]) from error
        return text

    def _syntax_error_in(self, source: str) -> str | None:
        try:
            self._pretrained.apply_chat_template([_as_json(GREETING)], chat_template=source, tokenize=False)
        except TemplateSyntaxError as error:
            return f"the chat template has {_describe(error)}"
        except Exception:  # it may well take other messages
            pass
        return None


def _describe(error: TemplateSyntaxError) -> str:
    return f"an error on line {error.lineno}: {error.message}"


def _as_json(message: ConversationMessage) -> Json:
    """Return a message in the form that chat templates take."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content} | given | message.template_fields
