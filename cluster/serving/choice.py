"""Building one choice from an engine's outputs.

It goes token by token, so the text does not depend on how the tokens were gathered, or on whether it is streamed.
"""

import math
from collections.abc import Sequence

from cluster.errors import ApiError, invalid
from cluster.serving.messages import Choice, Ending, Kind, Part, TokenScore
from cluster.serving.model import ServedModel, Task
from cluster.serving.parsers.scanner import Scanner
from cluster.serving.text import Detokenizer, Stops
from workers.messages import FinishReason, Logprobs, RequestOutput


class ChoiceBuilder:
    def __init__(self, index: int, model: ServedModel, task: Task, stops: Sequence[str]) -> None:
        self.task, self._token_bytes = task, model.tokenizer.token_bytes
        request, self._scanner, self._stops = task.request, Scanner(), Stops(stops)
        hidden = task.hidden_tokens
        self._detokenizer = Detokenizer(model.tokenizer.backend, request.prompt, hidden)
        self._unread = frozenset() if task.include_stop else request.stop_tokens | request.extra_stop_tokens
        self._unshown = hidden | self._unread
        self._reading = (
            model.parser.read(self._scanner, task.expected) if task.expected else self._scanner.pass_on(Kind.TEXT)
        )
        self._choice = Choice(index)
        self._called = self._read_all = self.finished = False
        self._scored = 1  # of the prompt's tokens; nothing predicts the first
        self.cached_tokens: int | None = None
        self.completion_tokens = self.reasoning_tokens = 0
        Part(Kind.TEXT, task.echo or "").append_to(self._choice.parts)
        if request.score_from:
            first = TokenScore(self._token_bytes(request.prompt[0]), None)
            added = request.prompt[0] in hidden and not (task.echo or "").startswith(first.text)  # by the tokenizer
            self._choice.scores.append(first._replace(shown=not added))

    def add(self, output: RequestOutput) -> None:
        if output.finish is FinishReason.NOT_FINITE:
            raise _not_finite()
        if output.finish is FinishReason.GRAMMAR_FAILED:
            message = "The schema cannot be followed further: it has a dead end, or has grown too complex."
            raise invalid(self.task.grammar_field, message, "invalid_schema")
        if self.cached_tokens is None:
            self.cached_tokens = output.cached_tokens
        self._score_prompt(output.prompt_logprobs)
        for index, token in enumerate(output.tokens[: self.task.request.max_tokens]):  # an engine always draws one
            self._choice.tokens.append(token)
            if output.logprobs:
                self._choice.scores.append(self._score(token, output.logprobs[index], token not in self._unshown))
            self.completion_tokens += 1
            self.reasoning_tokens += self._scanner.kind is Kind.REASONING
            if token in self.task.request.extra_stop_tokens:
                self._choice.stop_token = token
            if token not in self._unread:
                self._read(self._detokenizer.push(token))
            if self._stops.found or self._read_all:
                return self._finish(cut_short=False)
        if output.finish:
            self._scanner.ended = True
            self._read(self._detokenizer.flush())
            self._finish(cut_short=output.finish is FinishReason.LENGTH or not self.completion_tokens)

    def take(self) -> Choice:
        """All that was added since the previous call."""
        choice, self._choice = self._choice, Choice(self._choice.index)
        return choice

    def _read(self, text: str) -> None:
        """Stop strings are looked for in the answer only, not in reasoning or in calls."""
        self._scanner.unread += text
        try:
            next(self._reading)
        except StopIteration:
            self._read_all = True
        parts, self._scanner.parts = self._scanner.parts, []
        may_stop = self.completion_tokens > self.task.request.min_tokens
        for part in parts:
            safe = self._stops.push(part.text, may_stop) if part.kind is Kind.TEXT else self._stops.flush()
            Part(Kind.TEXT, safe).append_to(self._choice.parts)
            if self._stops.found:
                Part(Kind.TEXT, self._stops.found if self.task.include_stop else "").append_to(self._choice.parts)
                return
            if part.kind is not Kind.TEXT:
                part.append_to(self._choice.parts)
                self._called |= part.kind is Kind.CALL

    def _finish(self, cut_short: bool) -> None:
        Part(Kind.TEXT, self._stops.flush()).append_to(self._choice.parts)
        self.finished, self._choice.stop = True, self._stops.found
        if cut_short and not self._stops.found:
            self._choice.ending = Ending.LENGTH
        else:
            self._choice.ending = Ending.CALLS if self._called else Ending.STOP

    def _score_prompt(self, scores: Sequence[Logprobs]) -> None:
        tokens = self.task.request.prompt[self._scored : self._scored + len(scores)]
        self._choice.scores += map(self._score, tokens, scores)
        self._scored += len(scores)

    def _score(self, token: int, logprobs: Logprobs, shown: bool = True) -> TokenScore:
        if math.isnan(logprobs.chosen):
            raise _not_finite()
        top = tuple(TokenScore(self._token_bytes(other), logprob) for other, logprob in logprobs.top)
        return TokenScore(self._token_bytes(token), logprobs.chosen, top, shown)


def _not_finite() -> ApiError:
    return ApiError(500, "scores_not_finite", "The model's scores are not finite; try it with a wider dtype.")
