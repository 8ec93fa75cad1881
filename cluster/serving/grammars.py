"""The grammar that a reply must follow, and the trial that it must pass before any worker sees it."""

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
from cluster.serving.parsers.lark import ANY_TOKENS, Lark
from cluster.serving.tokenizer import Tokenizer

REMEMBERED_VERDICTS = 4096
REMEMBERED_CHARACTERS = 16 << 10
"""A longer verdict, which holds relaxed schemas, is worked out again."""

_TRIAL = Path(__file__).with_name("trial.py")


def field_of(chat: Chat, constraint: Constraint | None) -> str:
    """The one to blame for a grammar."""
    if (answer := _answer(chat, constraint)) and not chat.toolbox.required:
        return answer.field
    return "tools" if chat.toolbox.tools else "reasoning_effort"


class Grammars:
    def __init__(self, parser: ReplyParser, tokenizer: Tokenizer) -> None:
        self._parser = parser
        markers = [*parser.openings, *parser.markers, *(parser.thought or ())]
        self.marker_tokens = {
            text: token for text, token in tokenizer.added.items() if any(text in marker for marker in markers)
        }
        # llguidance takes an added token in angle brackets for a special one, whatever the tokenizer says.
        self._controls = {
            text: token
            for text, token in self.marker_tokens.items()
            if token in tokenizer.special or (text.startswith("<") and text.endswith(">"))
        }
        self._vocabulary = max(self._controls.values(), default=0) + 1
        self._judges = asyncio.Semaphore(2)
        self._verdicts: dict[bytes, asyncio.Future[str]] = {}

    def write_plain(self, constraint: Constraint) -> str:
        """The grammar of a completion, which has no reasoning and no calls."""
        lark = Lark(self._controls)
        return lark.finish(lark.constraint(constraint))

    def write(
        self,
        chat: Chat,
        start: ReplyStart,
        constraint: Constraint | None = None,
        schemas: dict[str, Json] | None = None,
    ) -> str | None:
        """The grammar of a chat's reply, or None if that is free. `schemas` replace those of some tools' arguments."""
        toolbox, lark, budget = chat.toolbox, Lark(self._controls), chat.reasoning.budget
        constraint = _answer(chat, constraint)
        if not (toolbox.required or toolbox.only or constraint or any(tool.strict for tool in toolbox.tools)):
            if budget is None or start is ReplyStart.ANSWER:
                return None
            return lark.finish(f"{self._parser.thought_rule(lark, start, budget)} {ANY_TOKENS}")
        answer = calls = None
        if not toolbox.required:
            answer = lark.constraint(constraint) if constraint else self._parser.text_rule(lark)
        if toolbox.tools:
            schemas = _schemas(toolbox) | (schemas or {})
            arguments = {tool.name: lark.json(schemas[tool.name], lenient=not tool.strict) for tool in toolbox.allowed}
            after_text = constraint is None and not toolbox.required
            calls = self._parser.calls_rule(lark, arguments, toolbox.parallel, after_text)
        return lark.finish(self._parser.reply_rule(lark, start, budget, answer, calls))

    async def write_relaxed(self, chat: Chat, start: ReplyStart, constraint: Constraint | None) -> str:
        """A checked grammar for a chat whose first one failed, without what its tools' schemas cannot enforce.

        Only a tool that is not strict is relaxed. One that is strict is refused by name.
        """
        schemas = _schemas(chat.toolbox)
        tools = [{"name": t.name, "schema": schemas[t.name], "strict": t.strict} for t in chat.toolbox.allowed]
        verdict = json.loads(await self._verdict(self._try_tools, await asyncio.to_thread(json.dumps, tools)))
        if fault := verdict.get("fault"):
            raise _unenforceable("tools", fault, verdict.get("tool"))
        grammar = await asyncio.to_thread(self.write, chat, start, constraint, verdict["relaxed"])
        assert grammar
        await self.check(grammar, field_of(chat, constraint))
        return grammar

    async def check(self, grammar: str, field: str) -> None:
        """A schema can overflow llguidance's stack or keep it busy for minutes, so a process of its own goes first."""
        if fault := await self._verdict(self._try, grammar):
            raise _unenforceable(field, fault)

    async def _verdict(self, trial: Callable[[str], str], text: str) -> str:
        key = hashlib.sha256(text.encode()).digest()
        if (verdict := self._recall(key)) is None:
            await self._judges.acquire()  # a caller who leaves meanwhile leaves no trial behind
            verdict = self._recall(key) or asyncio.create_task(asyncio.to_thread(trial, text))
            verdict.add_done_callback(lambda _: self._judges.release())
        self._verdicts[key] = verdict
        if len(self._verdicts) > REMEMBERED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        if len(result := await asyncio.shield(verdict)) > REMEMBERED_CHARACTERS:
            self._verdicts.pop(key, None)
        return result

    def _recall(self, key: bytes) -> asyncio.Future[str] | None:
        verdict = self._verdicts.pop(key, None)
        return None if verdict and verdict.done() and (verdict.cancelled() or verdict.exception()) else verdict

    def _try(self, grammar: str) -> str:
        """Why the grammar is refused; empty if it is not."""
        return str(json.loads(self._run_trial("grammar", grammar))["fault"])

    def _try_tools(self, tools: str) -> str:
        return self._run_trial("tools", tools)

    def _run_trial(self, task: str, text: str) -> str:
        """The JSON that `trial.py` prints, or would have printed about its own death."""
        sizes = self._vocabulary, limits.GRAMMAR_CPU_SECONDS, limits.GRAMMAR_BYTES
        command = [sys.executable, "-P", str(_TRIAL), task, *map(str, sizes)]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode > 0:
            raise RuntimeError(f"a grammar could not be tried: {done.stderr.decode()[-500:]}")
        if done.returncode == -signal.SIGPROF:
            return json.dumps({"fault": f"it takes more than {limits.GRAMMAR_CPU_SECONDS} seconds to compile"})
        return done.stdout.decode() or json.dumps({"fault": "it is too deep or too large to compile"})


def _unenforceable(field: str, fault: str, tool: str | None = None) -> ApiError:
    subject = f"The schema of the tool {tool}" if tool else "The schema"
    return invalid(field, f"{subject} cannot be enforced: {fault}.", "invalid_schema")


def _answer(chat: Chat, constraint: Constraint | None) -> Constraint | None:
    return constraint if chat.schema is None else Constraint("json", chat.schema, "response_format")


_ANY: Json = {"type": "object"}
_OTHER_PARAMETERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_OTHER_PARAMETERS |= {"$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum", "minProperties"}
_OTHER_PARAMETERS |= {"dependencies", "dependentRequired", "dependentSchemas"}
"""The keywords by which a schema can speak of parameters that its `properties` do not list."""


def _schemas(toolbox: Toolbox) -> dict[str, Json]:
    """What the arguments of each tool are held to."""
    return {tool.name: _arguments(tool) if tool.strict or toolbox.required else _ANY for tool in toolbox.allowed}


def _arguments(tool: Tool) -> Json:
    """Where a schema only lists parameters, or lists none, it allows others, but the tool has no use for them."""
    schema = {keyword: value for keyword, value in tool.parameters.items() if value is not None} | _ANY
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not schema.keys() & _OTHER_PARAMETERS and isinstance(listed, dict) and isinstance(required, list):
        if all(isinstance(name, str) and name in listed for name in required):
            return schema | {"additionalProperties": False}
    return schema
