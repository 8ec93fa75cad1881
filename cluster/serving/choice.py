"""Builds one choice of a reply from an engine's outputs.

Each token passes through the detokenizer, then the tool and reasoning parser, then the stop checker. Wherever one of
those could act, tokens go through one at a time, so the result does not depend on how they were batched.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from cluster.errors import ApiError, invalid
from cluster.serving.messages import Choice, ChoiceProgress, Ending, PartKind, ReplyPart, TokenScore
from cluster.serving.model import ChoiceTask, ServedModel
from cluster.serving.parsers.scanner import ReplyScanner
from cluster.serving.text import Detokenizer, StopChecker
from workers.messages import FinishReason, Logprobs, Request, RequestOutput


class ChoiceBuilder:
    """Accumulates one choice's text, reasoning, tool calls and log-probabilities, and decides when it has ended."""

    def __init__(self, index: int, model: ServedModel, task: ChoiceTask, stops: Sequence[str]) -> None:
        request = task.request
        self.task = task
        self.finished = False
        self.cached_tokens: int | None = None  # as the first output reports them
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.accepted_drafts = 0
        self.rejected_drafts = 0

        self._token_bytes = model.tokenizer.token_bytes
        self._detokenizer = Detokenizer(model.tokenizer.backend, request.prompt, task.hidden_tokens)
        self._stop_tokens = request.stop_tokens | request.extra_stop_tokens
        self._undecoded_tokens = frozenset() if task.include_stop else self._stop_tokens
        self._unshown_tokens = task.hidden_tokens | self._undecoded_tokens
        self._stop_checker = StopChecker(stops)
        self._has_stop_strings = bool(stops)

        # The parser is a generator. Each `next` lets it consume the text that has been added to the scanner.
        self._scanner = ReplyScanner()
        self._parsing = (
            model.parser.read(self._scanner, task.expected) if task.expected else self._scanner.pass_on(PartKind.TEXT)
        )
        self._parser_done = False  # whether the parser has found the end of the reply
        self._has_calls = False

        self._choice = Choice(index)  # what is new since the last `take`
        self._next_scored_position = 1  # in the prompt, whose first token nothing predicts
        echo = task.echo or ""
        self._append_text(echo)
        if request.score_from:
            first = TokenScore(bytes=self._token_bytes(request.prompt[0]), logprob=None)
            added_by_tokenizer = request.prompt[0] in task.hidden_tokens and not echo.startswith(first.text)
            self._choice.scores.append(first._replace(shown=not added_by_tokenizer))

    def add(self, output: RequestOutput) -> None:
        """Take in one output of the engine. Any tokens after the end of the choice are dropped."""
        if output.finish is FinishReason.NOT_FINITE:
            raise _not_finite()
        if output.finish is FinishReason.GRAMMAR_FAILED:
            message = "The schema cannot be followed further: it has a dead end, or has grown too complex."
            raise invalid(self.task.grammar_field, message, "invalid_schema")
        if self.cached_tokens is None:
            self.cached_tokens = self._choice.cached_tokens = output.cached_tokens
        self._score_prompt(output.prompt_logprobs)
        tokens = output.tokens[: self.task.request.max_tokens]  # An engine samples one even if `max_tokens` is 0.
        tokens_before = self.completion_tokens
        if output.logprobs or not self._is_plain_text(tokens):
            self._add_one_by_one(tokens, output.logprobs)
        else:  # This is most of a long reply, and takes a fraction of the time.
            self._choice.tokens += tokens
            self.completion_tokens += len(tokens)
            self._parse("".join(map(self._detokenizer.push, tokens)))
        if output.accepted_drafts or output.rejected_drafts:
            self._count_drafts(output, kept_tokens=self.completion_tokens - tokens_before)
        if output.finish and not self.finished:
            self._scanner.ended = True
            self._parse(self._detokenizer.flush())
            self._finish(cut_short=output.finish is FinishReason.LENGTH or not self.completion_tokens)

    def catch_up(self, progress: ChoiceProgress) -> Request:
        """Replay what another deployment has sent of this choice, and return the request for the rest of it."""
        request = self.task.request
        self.add(RequestOutput(request.id, tokens=progress.tokens, logprobs=[], cached_tokens=0, finish=None))
        self.take()
        self.finished = progress.finished
        self.cached_tokens = progress.cached_tokens
        self.accepted_drafts = progress.accepted_drafts
        self.rejected_drafts = progress.rejected_drafts
        self._next_scored_position += progress.scored_prompt_tokens
        score_from = self._next_scored_position if request.score_from else None
        return replace(request, generated=tuple(progress.tokens), score_from=score_from)

    def take(self) -> Choice:
        """Return all that has been added since the previous call."""
        choice = self._choice
        self._choice = Choice(choice.index)
        return choice

    def _count_drafts(self, output: RequestOutput, kept_tokens: int) -> None:
        """Count an output's draft tokens. One that lies past the end of the choice is rejected, even if it was right.

        An output ends with a token that was not drafted. If it holds several steps, it does not say where their other
        such tokens lie, so they are taken to be among those that are kept.
        """
        dropped_drafts = max(0, len(output.tokens) - kept_tokens - 1)
        accepted = max(0, output.accepted_drafts - dropped_drafts)
        rejected = output.accepted_drafts + output.rejected_drafts - accepted
        self.accepted_drafts += accepted
        self.rejected_drafts += rejected
        self._choice.accepted_drafts += accepted
        self._choice.rejected_drafts += rejected

    def _is_plain_text(self, tokens: list[int]) -> bool:
        """Say whether none of these tokens can end the reply or begin another part of it."""
        return self._scanner.rest_is_text and not self._has_stop_strings and self._stop_tokens.isdisjoint(tokens)

    def _add_one_by_one(self, tokens: list[int], logprobs: list[Logprobs]) -> None:
        for index, token in enumerate(tokens):
            self._choice.tokens.append(token)
            if logprobs:
                self._choice.scores.append(self._score(token, logprobs[index], shown=token not in self._unshown_tokens))
            self.completion_tokens += 1
            if self._scanner.kind is PartKind.REASONING:
                self.reasoning_tokens += 1
            if token in self.task.request.extra_stop_tokens:
                self._choice.stop_token = token
            if token not in self._undecoded_tokens:
                self._parse(self._detokenizer.push(token))
            if self._stop_checker.found or self._parser_done:
                self._finish(cut_short=False)
                return

    def _parse(self, text: str) -> None:
        """Run the parser over more text, and add the parts that it finds to the choice.

        Stop strings are looked for only in the answer, not in reasoning or tool calls.
        """
        self._scanner.unread += text
        try:
            next(self._parsing)
        except StopIteration:
            self._parser_done = True
        may_stop = self.completion_tokens > self.task.request.min_tokens
        for part in self._scanner.take_parts():
            if part.kind is PartKind.TEXT:
                self._append_text(self._stop_checker.push(part.text, may_stop))
            else:
                self._append_text(self._stop_checker.flush())
            if self._stop_checker.found:
                if self.task.include_stop:
                    self._append_text(self._stop_checker.found)
                return
            if part.kind is not PartKind.TEXT:
                part.append_to(self._choice.parts)
            if part.kind is PartKind.CALL:
                self._has_calls = True

    def _append_text(self, text: str) -> None:
        ReplyPart(PartKind.TEXT, text).append_to(self._choice.parts)

    def _finish(self, cut_short: bool) -> None:
        """Release any text that was held back, and set the finish reason."""
        self._append_text(self._stop_checker.flush())
        self.finished = True
        self._choice.stop = self._stop_checker.found
        if cut_short and not self._stop_checker.found:
            self._choice.ending = Ending.LENGTH
        elif self._has_calls:
            self._choice.ending = Ending.CALLS
        else:
            self._choice.ending = Ending.STOP

    def _score_prompt(self, scores: Sequence[Logprobs]) -> None:
        """Add the log-probabilities of the prompt's next tokens, which chunked prefill delivers in pieces."""
        self._choice.scored_prompt_tokens += len(scores)
        start = self._next_scored_position
        tokens = self.task.request.prompt[start : start + len(scores)]
        self._choice.scores += map(self._score, tokens, scores)
        self._next_scored_position += len(scores)

    def _score(self, token: int, logprobs: Logprobs, shown: bool = True) -> TokenScore:
        if math.isnan(logprobs.chosen):
            raise _not_finite()
        top = tuple(TokenScore(self._token_bytes(other), logprob) for other, logprob in logprobs.top)
        return TokenScore(bytes=self._token_bytes(token), logprob=logprobs.chosen, top=top, shown=shown)


def _not_finite() -> ApiError:
    return ApiError(500, "scores_not_finite", "The model's scores are not finite; try it with a wider dtype.")
