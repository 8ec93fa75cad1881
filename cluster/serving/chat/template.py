"""From a conversation to the text of its prompt, with nothing that the client sent lost in silence."""

import re
from dataclasses import replace
from typing import NamedTuple

from cluster.errors import invalid
from cluster.serving import limits
from cluster.serving.chat.arrangements import ARRANGEMENTS, with_results_matched
from cluster.serving.chat.probe import Cuts, Probe
from cluster.serving.chat.reasoning_switch import ReasoningSwitch
from cluster.serving.chat.renderer import GREETING, Refused, Renderer
from cluster.serving.chat.tool_schemas import ToolSchemas
from cluster.serving.messages import Chat, ConversationMessage
from cluster.serving.parsers.history import roles_named_in
from cluster.serving.tokenizer import Tokenizer

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Rendered(NamedTuple):
    text: str
    omitted: tuple[str, ...]  # the paths of what the template left out, one for each kind of thing


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._renderer = renderer = Renderer(tokenizer)
        self.parser, self.syntax_error = renderer.parser, renderer.syntax_error
        self._roles = _USUAL_ROLES | roles_named_in(renderer.source)
        self._reasoning, self._tool_schemas = ReasoningSwitch(renderer), ToolSchemas(renderer)
        self._cuts = Cuts(renderer.source)
        self._is_judge = self._shows_only_the_last_turn()

    def render(self, chat: Chat) -> Rendered:
        """Use the first arrangement of the messages that the template shows whole."""
        self._check(chat)
        tools, dropped_keywords = self._tool_schemas.fit(chat.toolbox.tools)
        chat = self._prepared(replace(chat, toolbox=replace(chat.toolbox, tools=tools)))
        probe, tried, cause = Probe(chat), [], ""
        for arrangement in ARRANGEMENTS[:1] if self._is_judge else ARRANGEMENTS:
            if (stand_in := arrangement.of(probe.chat, self.parser)) in tried:
                continue
            tried.append(stand_in)
            try:
                missing = probe.missing_from(self._renderer.render(chat, *stand_in))
                if not self._is_judge and (lost := [piece.path for piece in missing if piece.essential]):
                    raise Refused(f"it would leave out {lost[0]}")
                text = self._renderer.render(chat, *arrangement.of(chat, self.parser))
            except Refused as refusal:
                cause = str(refusal)
                continue
            omitted = [piece.path for piece in missing] + self._cuts.first_in(chat.messages, text) + dropped_keywords
            return Rendered(text, _one_of_each_kind(omitted))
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
                field, roles = f"{message.path}.role", ", ".join(sorted(self._roles))
                raise invalid(field, f"{field} is {message.role!r}, but this model's roles are {roles}.")

    def _prepared(self, chat: Chat) -> Chat:
        variables = self.parser.variables(chat.reasoning.effort) if chat.reasoning.effort else {}
        messages = with_results_matched(chat.messages)
        chat = replace(chat, messages=messages, variables=variables | chat.variables)
        return self._reasoning.apply(chat)

    def _shows_only_the_last_turn(self) -> bool:
        """Whether the model judges a message, as Granite Guardian does. Text merged into it would be judged too."""
        probe = Probe(Chat([replace(GREETING, path="first"), ConversationMessage("assistant", "Hello"), GREETING]))
        try:
            return any(piece.path == "first" for piece in probe.missing_from(self._renderer.present(probe.chat)))
        except Refused:
            return False


def _one_of_each_kind(paths: list[str]) -> tuple[str, ...]:
    """Whole messages are all listed. Of a field that many messages have, only the first is."""
    kinds: dict[str, str] = {}
    for path in paths:
        kinds.setdefault(re.sub(r"\.\d+\.", "..", path), path)
    return tuple(kinds.values())
