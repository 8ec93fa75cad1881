"""Other ways to write the same conversation, for a chat template that refuses it or would leave something out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cluster.serving.messages import Chat, ConversationMessage, Tool
from cluster.serving.parsers.base import ReplyParser
from cluster.serving.parsers.history import calls_as_text, joined, result_as_text, text_apart

Rewrite = Callable[[list[ConversationMessage]], list[ConversationMessage]]


@dataclass(frozen=True)
class Arrangement:
    """One way to rewrite a conversation before it is rendered."""

    calls: Rewrite  # rewrites calls and their results, before the parser adapts them
    turns: Rewrite  # rewrites system messages and the order of turns, after the parser has added its instructions

    def apply(self, chat: Chat, parser: ReplyParser) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        """Return the messages and the tools to give to the template."""
        messages, tools = parser.adapt_history(self.calls(list(chat.messages)), chat.toolbox.tools)
        return self.turns(messages), tools


def with_results_matched(messages: Sequence[ConversationMessage]) -> list[ConversationMessage]:
    """Put tool results in the order of their calls, and give them their tools' names.

    Few templates show a call's id. The others match a result to its call by position or by name.
    """
    matched: list[ConversationMessage] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            matched += run
            continue
        preceding_calls = matched[-1].calls if matched else ()
        calls = {call.id: (index, call.name) for index, call in enumerate(preceding_calls)}
        unknown_call = (len(calls), "")  # Its results go last.
        pairs = [(calls.get(result.call_id, unknown_call), result) for result in run]
        for (_, name), result in sorted(pairs, key=lambda pair: pair[0]):
            matched.append(replace(result, name=result.name or name))
    return matched


def _unchanged(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    return messages


def _stray_results_as_text(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    """Turn each tool result that has no call into a user message.

    A client that shortens a conversation may cut a call and keep its result.
    """
    rewritten = []
    awaited: set[str] = set()
    for message in text_apart(messages):
        if message.role == "tool" and message.call_id not in awaited:
            message = ConversationMessage("user", result_as_text(message))
        if message.role != "tool":
            awaited = {call.id for call in message.calls}
        rewritten.append(message)
    return rewritten


def _system_first(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    """Merge all system messages into one at the start, and join other neighbours of one role."""
    return joined(sorted(messages, key=lambda message: message.role != "system"))


def _user_first(messages: list[ConversationMessage]) -> list[ConversationMessage]:
    """Make the user speak first, for templates that want user and assistant to alternate and know no other role."""
    messages = _system_first(messages)
    turns = joined([replace(message, role="user") if message.role == "system" else message for message in messages])
    return [ConversationMessage("user"), *turns] if turns[0].role == "assistant" else turns


ARRANGEMENTS = [
    Arrangement(calls=calls, turns=turns)
    for calls in (_unchanged, text_apart, _stray_results_as_text, calls_as_text)
    for turns in (_unchanged, _system_first, _user_first)
]
"""The arrangements to try, beginning with the one that changes least."""
