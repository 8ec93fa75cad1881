"""The dialects in which a call is a JSON object with a name and arguments."""

import re
from collections.abc import Sequence

from pydantic_core import from_json

from cluster.serving.messages import Call, ConversationMessage, Kind, Tool
from cluster.serving.parsers.base import Expected, ReplyParser, stream_arguments
from cluster.serving.parsers.history import as_json, one_call_at_a_time, text_apart
from cluster.serving.parsers.lark import Lark
from cluster.serving.parsers.scanner import JsonValue, Reading, Scanner

_HEAD = re.compile(
    r'\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"\\]+)",\s*"(?:arguments|parameters)":\s*(?=\{)'
)
_LONGEST_HEAD = 256


class JsonCalls(ReplyParser):
    closing = ""  # ends the calls, in the dialects that have such a marker
    arguments_key = "arguments"

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        head = f'{{"name": {as_json(name)}, "{self.arguments_key}": '
        return f'{lark.literal(head)} {arguments} "}}"'

    def read_calls(self, scanner: Scanner, expected: Expected, opening: str) -> Reading[bool]:
        """Models write one call or several, with or without a list's brackets and commas, whatever they were told."""
        bracket = (yield from scanner.accept("[")) or ""
        is_empty = bool(bracket and (yield from scanner.peek("]")))  # which says that no call is needed
        if not is_empty:
            if not (yield from self.read_call(scanner, opening + bracket)):
                return False
            while expected.parallel and (yield from self._another_call_follows(scanner)):
                if not (yield from self.read_call(scanner, "")):
                    break
        yield from scanner.accept("]")
        if self.closing:
            yield from scanner.accept(self.closing)
        return not is_empty

    def _another_call_follows(self, scanner: Scanner) -> Reading[bool]:
        """Reads past separators. Only before a closing marker can a second list be told from text."""
        separators = (",", ";", "]", "[") if self.closing else (",", ";")
        passed = ""
        while separator := (yield from scanner.peek(*separators)):
            space, _ = yield from scanner.gather(separator)
            passed += space + separator
        if (yield from scanner.peek("{")):
            return True
        if "[" in passed and not (yield from scanner.peek(self.closing)):  # the bracket began text, such as a citation
            scanner.unread = passed[passed.index("[") :] + scanner.unread
        return False

    def read_call(self, scanner: Scanner, before: str, known: frozenset[str] | None = None) -> Reading[bool]:
        """With its name first, a call streams. If what comes is no call, it is text, and so is what came `before`."""
        text, value = "", JsonValue()
        if (yield from scanner.peek("{")):
            while piece := (yield from scanner.advance(value)):
                text += piece
                if (head := _HEAD.match(text, 0, _LONGEST_HEAD)) and (known is None or head[1] in known):
                    scanner.unread = text[head.end() :] + scanner.unread
                    yield from stream_arguments(scanner, head[1])
                    yield from _skip_to_end_of_object(scanner)
                    return True
        if (call := _parse(text)) and (known is None or call.name in known):
            arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)
            scanner.emit(Kind.CALL, arguments, call.name)
            return True
        scanner.emit(Kind.TEXT, before + text)
        return False


def _skip_to_end_of_object(scanner: Scanner) -> Reading[None]:
    if (yield from scanner.peek(",", "}")):
        (value := JsonValue()).extend("{")
        while (yield from scanner.advance(value)):
            pass


def _parse(text: str) -> Call | None:
    try:
        values = from_json(text)
    except ValueError:
        return None
    name, arguments = values.get("name"), values.get("arguments", values.get("parameters", {}))
    return Call("", name, arguments) if name and isinstance(name, str) and isinstance(arguments, dict | str) else None


class Hermes(JsonCalls):
    """Qwen 2.5 and 3, and Granite 4."""

    opening, closing = "<tool_call>", "</tool_call>"
    markers = (closing,)
    punctuation = "\n", f"\n{closing}\n{opening}\n", f"\n{closing}"


class Llama(JsonCalls):
    """Llama 3.1 to 3.3. No marker is needed: an answer that is the call of a known tool is that call."""

    opening, arguments_key, calls_follow_text = "", "parameters", False
    markers = ("<|python_tag|>",)
    stop_markers = ("<|eom_id|>", "<|eot_id|>")
    punctuation = "", "; ", ""

    def present(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        return one_call_at_a_time(text_apart(messages)), tools

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from scanner.accept(*self.markers)
        while expected.tools and (yield from self.read_call(scanner, "", expected.tools)):
            if not expected.parallel:
                return
            yield from scanner.accept(";", ",")
            yield from scanner.skip_space()
        yield from scanner.pass_on(Kind.TEXT)

    def text_rule(self, lark: Lark) -> str:
        return r"/\s*[^{\s](?s:.*)/"
