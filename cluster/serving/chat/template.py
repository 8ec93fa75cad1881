"""Turns a conversation into the text of its prompt, and reports whatever the chat template leaves out."""

import re
from dataclasses import replace
from typing import NamedTuple

from cluster.errors import invalid
from cluster.serving import limits
from cluster.serving.chat.arrangements import ARRANGEMENTS, with_results_matched
from cluster.serving.chat.probe import CutDetector, TemplateProbe
from cluster.serving.chat.reasoning_switch import ReasoningSwitch
from cluster.serving.chat.renderer import GREETING, TemplateRefused, TemplateRenderer
from cluster.serving.chat.tool_schemas import ToolSchemaFitter
from cluster.serving.messages import Chat, ConversationMessage
from cluster.serving.parsers.history import roles_named_in
from cluster.serving.tokenizer import Tokenizer

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}


class RenderedPrompt(NamedTuple):
    """The text of a prompt, and what the chat template left out of it."""

    text: str
    omitted: tuple[str, ...]  # the paths of what the template left out, one for each kind of thing


class ChatTemplate:
    """A model's chat template, wrapped so that nothing that the client sent is lost in silence."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        renderer = TemplateRenderer(tokenizer)
        self._renderer = renderer
        self.parser = renderer.parser
        self.syntax_error = renderer.syntax_error
        self._roles = _USUAL_ROLES | roles_named_in(renderer.source)
        self._reasoning = ReasoningSwitch(renderer)
        self._tool_schemas = ToolSchemaFitter(renderer)
        self._cuts = CutDetector(renderer.source)
        self._is_judge = self._shows_only_the_last_turn()

    def render(self, chat: Chat) -> RenderedPrompt:
        """Render the first arrangement of the messages in which the template loses nothing essential."""
        self._check(chat)
        tools, dropped_keywords = self._tool_schemas.fit(chat.toolbox.tools)
        chat = self._prepared(replace(chat, toolbox=replace(chat.toolbox, tools=tools)))
        probe = TemplateProbe(chat)
        arrangements = ARRANGEMENTS[:1] if self._is_judge else ARRANGEMENTS
        tried = []
        cause = ""
        for arrangement in arrangements:
            stand_in = arrangement.apply(probe.chat, self.parser)
            if stand_in in tried:
                continue
            tried.append(stand_in)
            probe_messages, probe_tools = stand_in
            try:
                missing = probe.missing_from(self._renderer.render(chat, probe_messages, probe_tools))
                lost = [marked.path for marked in missing if marked.essential]
                if lost and not self._is_judge:
                    raise TemplateRefused(f"it would leave out {lost[0]}")
                shown_messages, shown_tools = arrangement.apply(chat, self.parser)
                text = self._renderer.render(chat, shown_messages, shown_tools)
            except TemplateRefused as refusal:
                cause = str(refusal)
                continue
            omitted = [marked.path for marked in missing] + self._cuts.first_in(chat.messages, text) + dropped_keywords
            return RenderedPrompt(text, _one_of_each_kind(omitted))
        raise invalid("messages", f"The model's chat template refuses these messages: {cause}")

    def _check(self, chat: Chat) -> None:
        if not self._renderer.source:
            raise invalid("messages", "This model has no chat template; use /v1/completions.")
        if sum(1 + len(message.calls) for message in chat.messages) > limits.MESSAGES:
            raise invalid("messages", f"The messages and their calls are over the limit of {limits.MESSAGES}.")
        if taken := self._renderer.reserved_variables & chat.variables.keys():
            raise invalid("chat_template_kwargs", f"chat_template_kwargs may not set {min(taken)}.")
        for message in chat.messages:
            if message.role not in self._roles:
                field = f"{message.path}.role"
                roles = ", ".join(sorted(self._roles))
                raise invalid(field, f"{field} is {message.role!r}, but this model's roles are {roles}.")

    def _prepared(self, chat: Chat) -> Chat:
        """Return the chat with its tool results matched to their calls, and its reasoning effort applied."""
        variables = self.parser.reasoning_variables(chat.reasoning.effort) if chat.reasoning.effort else {}
        messages = with_results_matched(chat.messages)
        chat = replace(chat, messages=messages, variables=variables | chat.variables)
        return self._reasoning.apply(chat)

    def _shows_only_the_last_turn(self) -> bool:
        """Return whether the model is a judge of one message, as Granite Guardian is.

        A judge's messages are never rearranged, since text that was merged into that message would be judged too.
        """
        messages = [replace(GREETING, path="first"), ConversationMessage("assistant", "Hello"), GREETING]
        probe = TemplateProbe(Chat(messages))
        try:
            prompt = self._renderer.adapt_and_render(probe.chat)
        except TemplateRefused:
            return False
        return any(marked.path == "first" for marked in probe.missing_from(prompt))


def _one_of_each_kind(paths: list[str]) -> tuple[str, ...]:
    """Shorten a list of omitted paths: keep every whole message, but only the first of a field that many have."""
    kinds: dict[str, str] = {}
    for path in paths:
        kinds.setdefault(re.sub(r"\.\d+\.", "..", path), path)
    return tuple(kinds.values())
