"""Structured output: writes the grammar that a reply must follow, and test-compiles it before any worker sees it."""

import asyncio
import hashlib
import json
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from cluster.errors import ApiError, invalid
from cluster.serving import limits
from cluster.serving.messages import Chat, Constraint, Json, Tool, Toolbox
from cluster.serving.parsers.base import ReplyParser, ReplyStart
from cluster.serving.parsers.lark import ANY_TOKENS, LarkWriter
from cluster.serving.tokenizer import Tokenizer

MAX_CACHED_VERDICTS = 4096
MAX_CACHED_VERDICT_LENGTH = 16 << 10
"""A longer verdict, which holds relaxed schemas, is not cached."""

_TRIAL = Path(__file__).with_name("trial.py")


def grammar_field_of(chat: Chat, constraint: Constraint | None) -> str:
    """Return the request's field to blame if the grammar of this chat fails."""
    if (answer := _answer_constraint(chat, constraint)) and not chat.toolbox.required:
        return answer.field
    return "tools" if chat.toolbox.tools else "reasoning_effort"


def constrains_calls(chat: Chat, constraint: Constraint | None) -> bool:
    """Return whether a grammar governs the whole reply to this chat, and so any tool calls in it."""
    toolbox = chat.toolbox
    has_strict_tool = any(tool.strict for tool in toolbox.tools)
    return bool(toolbox.required or toolbox.only or has_strict_tool or _answer_constraint(chat, constraint))


class GrammarBuilder:
    """Writes and checks the llguidance grammars of one model, in the format of its tool and reasoning parser."""

    def __init__(self, parser: ReplyParser, tokenizer: Tokenizer) -> None:
        self._parser = parser
        markers = [*parser.openings, *parser.markers, *(parser.reasoning_markers or ())]
        # The added tokens that occur in the parser's markers, by their text.
        self.marker_tokens = {
            text: token for text, token in tokenizer.added.items() if any(text in marker for marker in markers)
        }
        # llguidance takes an added token in angle brackets for a special one, whatever the tokenizer says.
        self._control_tokens = {
            text: token
            for text, token in self.marker_tokens.items()
            if token in tokenizer.special or (text.startswith("<") and text.endswith(">"))
        }
        self._vocabulary = max(self._control_tokens.values(), default=0) + 1
        self._trial_slots = asyncio.Semaphore(2)
        self._verdicts: dict[bytes, asyncio.Future[str]] = {}  # by the input's hash, least recently used first

    def write_plain(self, constraint: Constraint) -> str:
        """Return the grammar of a completion, which has no reasoning and no tool calls."""
        lark = LarkWriter(self._control_tokens)
        return lark.finish(lark.constraint(constraint))

    def write(
        self,
        chat: Chat,
        start: ReplyStart,
        constraint: Constraint | None = None,
        schemas: dict[str, Json] | None = None,
    ) -> str | None:
        """Return the grammar of a chat's reply, or None if the reply is unconstrained.

        `schemas` replaces the argument schemas of the tools that it names.
        """
        toolbox = chat.toolbox
        budget = chat.reasoning.budget
        lark = LarkWriter(self._control_tokens)
        constraint = _answer_constraint(chat, constraint)
        if not constrains_calls(chat, constraint):
            if budget is None or start is ReplyStart.ANSWER:
                return None
            return lark.finish(f"{self._parser.reasoning_rule(lark, start, budget)} {ANY_TOKENS}")
        answer = None
        calls = None
        if not toolbox.required:
            answer = lark.constraint(constraint) if constraint else self._parser.text_rule(lark)
        if toolbox.tools:
            schemas = _argument_schemas(toolbox) | (schemas or {})
            arguments = {
                tool.name: self._parser.arguments_rule(lark, schemas[tool.name], tool.strict)
                for tool in toolbox.allowed
            }
            after_text = constraint is None and not toolbox.required
            calls = self._parser.calls_rule(lark, arguments, parallel=toolbox.parallel, after_text=after_text)
        return lark.finish(self._parser.reply_rule(lark, start, budget, answer=answer, calls=calls))

    async def write_relaxed(self, chat: Chat, start: ReplyStart, constraint: Constraint | None) -> str:
        """Return a checked grammar for a chat whose first one failed, by relaxing its tools' schemas.

        Only a tool that is not strict is relaxed. A strict one that cannot be enforced is refused by name.
        """
        schemas = _argument_schemas(chat.toolbox)
        tools = [
            {"name": tool.name, "schema": schemas[tool.name], "strict": tool.strict} for tool in chat.toolbox.allowed
        ]
        tools_json = await asyncio.to_thread(json.dumps, tools)
        verdict = json.loads(await self._verdict(self._try_tools, tools_json))
        if fault := verdict.get("fault"):
            raise _unenforceable("tools", fault, verdict.get("tool"))
        grammar = await asyncio.to_thread(self.write, chat, start, constraint, verdict["relaxed"])
        assert grammar
        await self.check(grammar, grammar_field_of(chat, constraint))
        return grammar

    async def check(self, grammar: str, field: str) -> None:
        """Raise an `ApiError` unless the grammar compiles.

        A schema can overflow llguidance's stack or keep it busy for minutes, so it is compiled in a separate process.
        """
        if fault := await self._verdict(self._try_grammar, grammar):
            raise _unenforceable(field, fault)

    async def _verdict(self, trial: Callable[[str], str], text: str) -> str:
        """Return `trial(text)`. The result is cached, and concurrent callers with the same text share one trial."""
        key = hashlib.sha256(text.encode()).digest()
        if (verdict := self._pop_cached(key)) is None:
            await self._trial_slots.acquire()  # A caller that is cancelled while it waits here starts no trial.
            verdict = self._pop_cached(key) or asyncio.create_task(asyncio.to_thread(trial, text))
            verdict.add_done_callback(lambda _: self._trial_slots.release())
        self._verdicts[key] = verdict
        if len(self._verdicts) > MAX_CACHED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        result = await asyncio.shield(verdict)
        if len(result) > MAX_CACHED_VERDICT_LENGTH:
            self._verdicts.pop(key, None)
        return result

    def _pop_cached(self, key: bytes) -> asyncio.Future[str] | None:
        """Remove and return a cached or running verdict, unless its trial was cancelled or raised."""
        verdict = self._verdicts.pop(key, None)
        if verdict and verdict.done() and (verdict.cancelled() or verdict.exception()):
            return None
        return verdict

    def _try_grammar(self, grammar: str) -> str:
        """Return the reason why the grammar is refused, or an empty string if it is accepted."""
        return str(json.loads(self._run_trial("grammar", grammar))["fault"])

    def _try_tools(self, tools: str) -> str:
        return self._run_trial("tools", tools)

    def _run_trial(self, task: str, text: str) -> str:
        """Run `trial.py` and return the JSON that it prints. If it is killed, return a fault in the same form."""
        arguments = [task, str(self._vocabulary), str(limits.GRAMMAR_CPU_SECONDS), str(limits.GRAMMAR_BYTES)]
        command = [sys.executable, "-P", str(_TRIAL), *arguments]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode > 0:
            raise RuntimeError(f"a grammar could not be tried: {done.stderr.decode()[-500:]}")
        if done.returncode == -signal.SIGPROF:
            return json.dumps({"fault": f"it takes more than {limits.GRAMMAR_CPU_SECONDS} seconds to compile"})
        return done.stdout.decode() or json.dumps({"fault": "it is too deep or too large to compile"})


def _unenforceable(field: str, fault: str, tool: str | None = None) -> ApiError:
    subject = f"The schema of the tool {tool}" if tool else "The schema"
    return invalid(field, f"{subject} cannot be enforced: {fault}.", "invalid_schema")


def _answer_constraint(chat: Chat, constraint: Constraint | None) -> Constraint | None:
    """Return the constraint on the answer's text. The chat's own schema takes precedence."""
    return constraint if chat.schema is None else Constraint("json", chat.schema, field="response_format")


_ANY_OBJECT: Json = {"type": "object"}
_OTHER_PARAMETERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_OTHER_PARAMETERS |= {"$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum", "minProperties"}
_OTHER_PARAMETERS |= {"dependencies", "dependentRequired", "dependentSchemas"}
"""The keywords by which a schema can speak of parameters that its `properties` do not list."""


def _argument_schemas(toolbox: Toolbox) -> dict[str, Json]:
    """Return the schema to enforce on the arguments of each allowed tool, by its name."""
    return {
        tool.name: _argument_schema(tool) if tool.strict or toolbox.required else _ANY_OBJECT
        for tool in toolbox.allowed
    }


def _argument_schema(tool: Tool) -> Json:
    """Return the schema of a tool's arguments, closed to unlisted parameters where that is safe.

    A schema that only lists parameters, or lists none, allows others too, but the tool has no use for them.
    """
    schema = {keyword: value for keyword, value in tool.parameters.items() if value is not None} | _ANY_OBJECT
    listed = schema.get("properties", {})
    required = schema.get("required", [])
    if not schema.keys() & _OTHER_PARAMETERS and isinstance(listed, dict) and isinstance(required, list):
        if all(isinstance(name, str) and name in listed for name in required):
            return schema | {"additionalProperties": False}
    return schema
