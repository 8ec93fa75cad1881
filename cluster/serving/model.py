"""One model's text side: from a `Generation` to checked requests for its engines."""

import asyncio
import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.errors import ApiError, invalid
from cluster.serving import limits
from cluster.serving.chat.template import ChatTemplate
from cluster.serving.defaults import read_defaults
from cluster.serving.grammars import Grammars, field_of
from cluster.serving.messages import Chat, ContextOverflow, Generation, Prompt, Reasoning
from cluster.serving.parsers.base import Expected, ReplyStart
from cluster.serving.tokenizer import Tokenizer, TooLong
from workers.messages import Request, Sampling

LEAST_TEMPERATURE = 1e-5
"""Below this, sampling is greedy."""


@dataclass(frozen=True)
class Task:
    """One choice to generate."""

    request: Request
    hidden_tokens: frozenset[int]  # these are left out of the text
    include_stop: bool = False
    echo: str | None = None  # the prompt's text, if the reply begins with it
    expected: Expected | None = None  # for a chat
    grammar_field: str | None = None
    omitted: tuple[str, ...] = ()  # the paths of what the chat template left out


class ServedModel:
    def __init__(self, folder: Path, vocabulary: int, max_length: int) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.vocabulary, self.max_length = vocabulary, max_length
        self._defaults, self._template = read_defaults(folder), ChatTemplate(tokenizer)
        self.parser, self.template_error = self._template.parser, self._template.syntax_error
        self._grammars = Grammars(self.parser, tokenizer)
        ends = tokenizer.pretrained.eos_token_id, *map(tokenizer.added.get, self.parser.stop_markers)
        self.stop_tokens = self._defaults.stop_tokens | {token for token in ends if token is not None}
        self._hidden_in_chats = tokenizer.special - set(self._grammars.marker_tokens.values())

    async def tasks(self, generation: Generation) -> list[Task]:
        """By the index of their choices. Whatever can refuse a request does so here."""
        tasks = await asyncio.to_thread(self._tasks, generation)
        first, prompt = tasks[0], generation.prompts[0]  # all of them have the same grammar
        if not (first.request.grammar and first.grammar_field):
            return tasks
        try:
            await self._grammars.check(first.request.grammar, first.grammar_field)
        except ApiError:
            if not (isinstance(prompt, Chat) and prompt.toolbox.tools and first.expected):
                raise
            grammar = await self._grammars.write_relaxed(prompt, first.expected.start, generation.constraint)
            return [replace(task, request=replace(task.request, grammar=grammar)) for task in tasks]
        return tasks

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._template.render(prompt).text
        try:
            tokens = self.tokenizer.encode(text, limits.COUNTED_TOKENS, add_special_tokens)
            if len(tokens) <= limits.COUNTED_TOKENS:
                return tokens
        except TooLong:
            pass
        raise invalid(_field(prompt), f"The text is over the limit of {limits.COUNTED_TOKENS} tokens.")

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids("tokens", tokens)
        return self.tokenizer.decode(tokens)

    def _tasks(self, generation: Generation) -> list[Task]:
        sampling = replace(self._defaults.sampling, **generation.sampling)
        sampling = replace(
            sampling,
            temperature=sampling.temperature if sampling.temperature >= LEAST_TEMPERATURE else 0.0,
            top_k=max(sampling.top_k or 0, 0) or None,
        )
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", generation.stop_token_ids)
        constraint = None if isinstance(generation.prompts[0], Chat) else generation.constraint
        plain_grammar = self._grammars.write_plain(constraint) if constraint else None
        by_prompt = [
            self._chat_task(prompt, generation, sampling)
            if isinstance(prompt, Chat)
            else self._completion_task(prompt, generation, sampling, plain_grammar)
            for prompt in generation.prompts
        ]
        if by_prompt[0].request.grammar and generation.ignore_eos:
            raise invalid("ignore_eos", "A constrained reply needs the model's end token, so it cannot ignore_eos.")
        if by_prompt[0].request.grammar and not self.stop_tokens:
            raise invalid(by_prompt[0].grammar_field, "A constrained reply needs an end token; this model has none.")
        tasks = []
        for task in by_prompt:
            for index in range(generation.n):
                # The shift keeps one seed's later choices apart from any other seed's first.
                seed = sampling.seed + (index << 65) if "seed" in generation.sampling else secrets.randbits(63)
                tasks.append(replace(task, request=replace(task.request, sampling=replace(sampling, seed=seed))))
        return tasks

    def _completion_task(
        self, prompt: str | list[int], generation: Generation, sampling: Sampling, grammar: str | None
    ) -> Task:
        tokens = self._encode(prompt, generation, "prompt") if isinstance(prompt, str) else prompt
        request = self._request(tokens, generation, sampling, "prompt")
        echo = None
        if generation.echo:
            echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(tokens)
            request = replace(request, score_from=None if sampling.logprobs is None else 1)
        return Task(
            replace(request, grammar=grammar),
            hidden_tokens=self.tokenizer.special if generation.skip_special_tokens else frozenset(),
            include_stop=generation.include_stop,
            echo=echo,
            grammar_field=generation.constraint.field if generation.constraint else None,
        )

    def _chat_task(self, chat: Chat, generation: Generation, sampling: Sampling) -> Task:
        text, omitted = self._template.render(chat)
        request = self._request(self._encode(text, generation, "messages"), generation, sampling, "messages")
        start = ReplyStart.ANSWER if chat.continued else self.parser.start(text)
        self._check_reasoning(chat.reasoning, start)
        grammar = self._grammars.write(chat, start, generation.constraint)
        field = field_of(chat, generation.constraint)
        if grammar and chat.continued:
            raise invalid(field, "A reply that continues the assistant's last message cannot be constrained.")
        expected = Expected(
            start=start,
            tools=frozenset(tool.name for tool in chat.toolbox.tools),
            parallel=chat.toolbox.parallel,
            constrained_answer=chat.schema is not None or generation.constraint is not None,
        )
        return Task(
            replace(request, grammar=grammar),
            hidden_tokens=self._hidden_in_chats if generation.skip_special_tokens else frozenset(),
            include_stop=generation.include_stop,
            expected=expected,
            grammar_field=field,
            omitted=omitted,
        )

    def _request(self, tokens: list[int], generation: Generation, sampling: Sampling, field: str) -> Request:
        if not tokens:
            raise invalid(field, "The prompt is empty.")
        max_tokens = self._max_tokens(len(tokens), generation, sampling, field)
        if generation.min_tokens > max_tokens:
            raise invalid("min_tokens", f"min_tokens is more than the {max_tokens} tokens that the reply may take.")
        self._check_ids(field, tokens)
        return Request(
            id="",
            prompt=tokens,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_tokens=frozenset() if generation.ignore_eos else self.stop_tokens,
            cache_salt=generation.cache_salt,
            extra_stop_tokens=generation.stop_token_ids,
            min_tokens=generation.min_tokens,
        )

    def _check_reasoning(self, reasoning: Reasoning, start: ReplyStart) -> None:
        always = start is ReplyStart.REASONING or self.parser.always_reasons
        if reasoning.required and (always if reasoning.effort == "none" else not self.parser.reasons):
            message = f"This model {'always reasons' if always else 'does not reason'} before it answers."
            raise invalid("reasoning_effort", message, "unsupported_parameter")

    def _encode(self, text: str, generation: Generation, field: str) -> list[int]:
        add_special_tokens = generation.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = field == "prompt"
        most = self.max_length + (limits.COUNTED_OVERFLOW if generation.cap_max_tokens else 0)
        try:
            return self.tokenizer.encode(text, most, add_special_tokens)
        except TooLong:
            raise replace(self._overflow(field, most, "the prompt has far more"), counted_all=False) from None

    def _max_tokens(self, length: int, generation: Generation, sampling: Sampling, field: str) -> int:
        entries = 1 if sampling.logprobs is None else 2 + sampling.logprobs
        share = limits.REPLY_ENTRIES // (generation.choices * entries) - (length if generation.echo else 0)
        wanted = generation.max_tokens
        if wanted is None or generation.cap_max_tokens:
            ceiling = wanted or max(self._defaults.max_tokens or share, generation.min_tokens)
            wanted = max(1, min(self.max_length - length, share, ceiling))
        if length + wanted > self.max_length:
            raise self._overflow(field, length, f"the prompt has {length} and the reply may take {wanted}")
        if wanted > share:
            message = f"The reply could hold over {limits.REPLY_ENTRIES} tokens and log-probabilities; ask for fewer."
            raise invalid("max_tokens", message, "reply_too_large")
        return wanted

    def _overflow(self, field: str, prompt_tokens: int, numbers: str) -> ContextOverflow:
        return ContextOverflow(
            status=400,
            code="context_length_exceeded",
            message=f"This model's maximum context length is {self.max_length} tokens, but {numbers}.",
            field=field,
            max_length=self.max_length,
            prompt_tokens=prompt_tokens,
        )

    def _check_ids(self, field: str, tokens: Collection[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            raise invalid(field, f"{field} holds a token id outside this model's 0 to {self.vocabulary - 1}.")


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
