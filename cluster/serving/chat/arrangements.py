"""Other ways to write the same conversation, for a template that refuses it or would leave something out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cluster.serving.messages import Chat, ConversationMessage, Tool
from cluster.serving.parsers.base import ReplyParser
from cluster.serving.parsers.history import calls_as_text, joined, result_as_text, text_apart

Rewrite = Callable[[list[ConversationMessage]], list[ConversationMessage]]


@dataclass(frozen=True)
class Arrangement:
    calls: Rewrite  # for calls and their results, before the dialect adapts them
    turns: Rewrite  # for system messages and the order of turns, after the dialect has added its instructions

    def of(self, chat: Chat, parser: ReplyParser) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        messages, tools = parser.present(self.calls(list(chat.messages)), chat.toolbox.tools)
        return self.turns(messages), tools


def with_results_matched(messages: Sequence[ConversationMessage]) -> list[ConversationMessage]:
    """Sort and name tool results. Few templates show a call's id; the others match a result by position or by name."""
    matched: list[ConversationMessage] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            matched += run
            continue
        calls = {call.id: (index, call.name) for index, call in enumerate(matched[-1].calls if matched else ())}
        found = sorted(((calls.get(m.call_id, (len(calls), "")), m) for m in run), key=lambda pair: pair[0])
        matched += (replace(result, name=result.name or name) for (_, name), result in found)
    return matched


def _unchanged(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    return messages


def _stray_results_as_text(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    """A client that shortens a conversation may cut a call and keep its result."""
    rewritten, awaited = [], set[str]()
    for message in text_apart(messages):
        if message.role == "tool" and message.call_id not in awaited:
            message = ConversationMessage("user", result_as_text(message))
        if message.role != "tool":
            awaited = {call.id for call in message.calls}
        rewritten.append(message)
    return rewritten


def _system_first(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    return joined(sorted(messages, key=lambda message: message.role != "system"))


def _user_first(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    """For templates that want the user and the assistant to take turns, and know no other role."""
    turns = joined([replace(m, role="user") if m.role == "system" else m for m in _system_first(messages)])
    return [ConversationMessage("user"), *turns] if turns[0].role == "assistant" else turns


ARRANGEMENTS = [
    Arrangement(calls, turns)
    for calls in (_unchanged, text_apart, _stray_results_as_text, calls_as_text)
    for turns in (_unchanged, _system_first, _user_first)
]
"""The least change comes first."""
