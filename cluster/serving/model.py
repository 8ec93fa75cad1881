"""Turns a `Generation` into checked engine requests, using the model's tokenizer, chat template and defaults."""

import asyncio
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cluster.errors import ApiError, invalid
from cluster.lanes import RunInThread
from cluster.serving import limits
from cluster.serving.chat.template import ChatTemplate
from cluster.serving.defaults import read_defaults
from cluster.serving.grammars import GrammarBuilder, constrains_calls, grammar_field_of
from cluster.serving.messages import Chat, ContextOverflow, Generation, Prompt, Reasoning
from cluster.serving.parsers.base import ExpectedReply, ReplyStart
from cluster.serving.tokenizer import TextTooLong, Tokenizer
from workers.messages import Request, Sampling
from workers.model.pooling import ModelTask
from workers.model.tokenizer_files import check_fit

MIN_TEMPERATURE = 1e-5
"""Sampling is greedy below this temperature."""


@dataclass(frozen=True)
class ChoiceTask:
    """One choice to generate: the request for the engine, and how to turn its tokens into text."""

    request: Request
    hidden_tokens: frozenset[int]  # tokens that are left out of the text
    include_stop: bool = False  # whether the text keeps the stop string or token that ended it
    echo: str | None = None  # the prompt's text, if the reply begins with it
    expected: ExpectedReply | None = None  # what the parser should expect; None for a completion
    grammar_field: str | None = None  # the request's field to blame if the grammar fails
    omitted: tuple[str, ...] = ()  # the paths of what the chat template left out


class TokenizingModel:
    """What the text side of every kind of model has: a tokenizer, and the limits of its tokens."""

    task = ModelTask.GENERATE

    def __init__(self, folder: Path, vocabulary: int, max_length: int, tokenizer: Path | None = None) -> None:
        self.tokenizer = Tokenizer(tokenizer or folder)
        if tokenizer:
            check_fit(self.tokenizer.backend.get_vocab(), model=folder, vocabulary=vocabulary)
        self.vocabulary = vocabulary
        self.max_length = max_length

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool) -> list[int]:
        """Return the tokens of a text or a chat, which may be longer than the model's context."""
        text = self._text_of(prompt)
        if len(text) > limits.COUNTED_CHARACTERS:
            message = f"The text is over the limit of {limits.COUNTED_CHARACTERS} characters."
            raise invalid(_prompt_field(prompt), message)
        try:
            tokens = self.tokenizer.encode(text, limits.COUNTED_TOKENS, add_special_tokens)
            if len(tokens) <= limits.COUNTED_TOKENS:
                return tokens
        except TextTooLong:
            pass
        raise invalid(_prompt_field(prompt), f"The text is over the limit of {limits.COUNTED_TOKENS} tokens.")

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids("tokens", tokens)
        return self.tokenizer.decode(tokens)

    def _text_of(self, prompt: str | Chat) -> str:
        assert isinstance(prompt, str), "only a model that generates has a chat template"
        return prompt

    def _check_ids(self, field: str, tokens: Collection[int]) -> None:
        """Refuse token ids that lie outside the vocabulary."""
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocabulary):
            raise invalid(field, f"{field} holds a token id outside this model's 0 to {self.vocabulary - 1}.")


class ServedModel(TokenizingModel):
    """The text side of a model: its tokenizer, chat template, parser and generation defaults. It holds no weights."""

    def __init__(self, folder: Path, vocabulary: int, max_length: int, tokenizer: Path | None = None) -> None:
        super().__init__(folder, vocabulary, max_length, tokenizer)
        self._defaults = read_defaults(folder)
        self._template = ChatTemplate(self.tokenizer)
        self.parser = self._template.parser
        self.template_error = self._template.syntax_error
        self._grammars = GrammarBuilder(self.parser, self.tokenizer)

        end_tokens = [self.tokenizer.pretrained.eos_token_id]
        end_tokens += [self.tokenizer.added.get(marker) for marker in self.parser.stop_markers]
        self.stop_tokens = self._defaults.stop_tokens | {token for token in end_tokens if token is not None}
        # The parser must see its markers, even those that are special tokens.
        self._hidden_in_chats = self.tokenizer.special - set(self._grammars.marker_tokens.values())

    async def tasks(
        self, generation: Generation, in_thread: RunInThread | None = asyncio.to_thread
    ) -> list[ChoiceTask]:
        """Return one task for each choice, in the order of their indices.

        Every check that can refuse a request runs here, before anything is sent to a group. Without `in_thread`,
        the work is done on the event loop.
        """
        build = partial(self._build_tasks, generation)
        tasks: list[ChoiceTask] = await in_thread(build) if in_thread else build()
        first = tasks[0]  # All the tasks have the same grammar.
        prompt = generation.prompts[0]
        if not (first.request.grammar and first.grammar_field):
            return tasks
        try:
            await self._grammars.check(first.request.grammar, first.grammar_field)
        except ApiError:
            if not (isinstance(prompt, Chat) and prompt.toolbox.tools and first.expected):
                raise
            # The fault may lie in the schema of a tool that is not strict, which can be relaxed.
            grammar = await self._grammars.write_relaxed(prompt, first.expected.start, generation.constraint)
            return [replace(task, request=replace(task.request, grammar=grammar)) for task in tasks]
        return tasks

    def _text_of(self, prompt: str | Chat) -> str:
        return prompt if isinstance(prompt, str) else self._template.render(prompt).text

    def _build_tasks(self, generation: Generation) -> list[ChoiceTask]:
        """Build and check the tasks, except that their grammar is not compiled yet."""
        sampling = self._sampling(generation)
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", generation.stop_token_ids)
        completion_grammar = None
        if generation.constraint and not isinstance(generation.prompts[0], Chat):
            completion_grammar = self._grammars.write_plain(generation.constraint)

        prompt_tasks = []
        for prompt in generation.prompts:
            if isinstance(prompt, Chat):
                prompt_tasks.append(self._chat_task(prompt, generation, sampling))
            else:
                prompt_tasks.append(self._completion_task(prompt, generation, sampling, completion_grammar))

        first = prompt_tasks[0]
        if first.request.grammar and generation.ignore_eos:
            raise invalid("ignore_eos", "A constrained reply needs the model's end token, so it cannot ignore_eos.")
        if first.request.grammar and not self.stop_tokens:
            raise invalid(first.grammar_field, "A constrained reply needs an end token; this model has none.")

        prediction = self._prediction(generation, first)
        tasks: list[ChoiceTask] = []
        for task in prompt_tasks:
            for index in range(generation.n):
                # The shift keeps one seed's later choices apart from any other seed's first.
                if "seed" in generation.sampling:
                    seed = sampling.seed + (index << 65)
                else:
                    seed = generation.entropy + (len(tasks) << 65)
                request = replace(task.request, sampling=replace(sampling, seed=seed), prediction=prediction)
                tasks.append(replace(task, request=request))
        return tasks

    def _prediction(self, generation: Generation, task: ChoiceTask) -> Sequence[int]:
        """Tokenise the prediction as a reply to this task. It is cut to the context, and to a choice's share."""
        if not generation.prediction:
            return ()
        tokens = self.tokenizer.encode_reply(
            generation.prediction,
            token_limit=min(self.max_length, limits.REPLY_ENTRIES // generation.choices),
            continues_text=task.request.prompt[-1] not in task.hidden_tokens,
        )
        return array("i", tokens)  # It is pickled for each choice, and an array is copied in one piece.

    def _sampling(self, generation: Generation) -> Sampling:
        """Return the model's default sampling parameters, overridden by those that the request gives."""
        sampling = replace(self._defaults.sampling, **generation.sampling)
        temperature = sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0.0
        top_k = sampling.top_k if sampling.top_k and sampling.top_k > 0 else None  # 0 and -1 both turn it off.
        return replace(sampling, temperature=temperature, top_k=top_k)

    def _completion_task(
        self, prompt: str | list[int], generation: Generation, sampling: Sampling, grammar: str | None
    ) -> ChoiceTask:
        tokens = self._encode(prompt, generation, field="prompt") if isinstance(prompt, str) else prompt
        request = self._request(tokens, generation, sampling, field="prompt")
        echo = None
        if generation.echo:
            echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(tokens)
            request = replace(request, score_from=None if sampling.logprobs is None else 1)
        return ChoiceTask(
            request=replace(request, grammar=grammar),
            hidden_tokens=self.tokenizer.special if generation.skip_special_tokens else frozenset(),
            include_stop=generation.include_stop,
            echo=echo,
            grammar_field=generation.constraint.field if generation.constraint else None,
        )

    def _chat_task(self, chat: Chat, generation: Generation, sampling: Sampling) -> ChoiceTask:
        text, omitted = self._template.render(chat)
        tokens = self._encode(text, generation, field="messages")
        request = self._request(tokens, generation, sampling, field="messages")
        start = ReplyStart.ANSWER if chat.continued else self.parser.start(text)
        self._check_reasoning(chat.reasoning, start)
        grammar = self._grammars.write(chat, start, generation.constraint)
        field = grammar_field_of(chat, generation.constraint)
        if grammar and chat.continued:
            raise invalid(field, "A reply that continues the assistant's last message cannot be constrained.")
        expected = ExpectedReply(
            start=start,
            tools={tool.name: tool.parameters for tool in chat.toolbox.tools},
            parallel=chat.toolbox.parallel,
            constrained_answer=chat.schema is not None or generation.constraint is not None,
            constrained_calls=constrains_calls(chat, generation.constraint),
        )
        return ChoiceTask(
            request=replace(request, grammar=grammar),
            hidden_tokens=self._hidden_in_chats if generation.skip_special_tokens else frozenset(),
            include_stop=generation.include_stop,
            expected=expected,
            grammar_field=field,
            omitted=omitted,
        )

    def _request(self, tokens: list[int], generation: Generation, sampling: Sampling, field: str) -> Request:
        """Return the engine request for a prompt. `field` is the one to blame if the prompt is refused."""
        if not tokens:
            raise invalid(field, "The prompt is empty.")
        max_tokens = self._max_tokens(len(tokens), generation, sampling, field)
        if generation.min_tokens > max_tokens:
            raise invalid("min_tokens", f"min_tokens is more than the {max_tokens} tokens that the reply may take.")
        self._check_ids(field, tokens)
        return Request(
            id="",  # `Replicas` gives each attempt its own.
            prompt=tokens,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_tokens=frozenset() if generation.ignore_eos else self.stop_tokens,
            cache_salt=generation.cache_salt,
            extra_stop_tokens=generation.stop_token_ids,
            min_tokens=generation.min_tokens,
        )

    def _check_reasoning(self, reasoning: Reasoning, start: ReplyStart) -> None:
        """Refuse a request that insists on turning reasoning on or off where the model cannot comply."""
        if not reasoning.required:
            return
        always_reasons = start is ReplyStart.REASONING or self.parser.always_reasons
        can_comply = not always_reasons if reasoning.effort == "none" else self.parser.reasons
        if not can_comply:
            message = f"This model {'always reasons' if always_reasons else 'does not reason'} before it answers."
            raise invalid("reasoning_effort", message, "unsupported_parameter")

    def _encode(self, text: str, generation: Generation, field: str) -> list[int]:
        """Tokenise a prompt. One that is far longer than the context is refused without being tokenised whole."""
        add_special_tokens = generation.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = field == "prompt"  # A chat template writes its own.
        token_limit = self.max_length + (limits.COUNTED_OVERFLOW if generation.cap_max_tokens else 0)
        try:
            return self.tokenizer.encode(text, token_limit, add_special_tokens)
        except TextTooLong:
            raise ContextOverflow.uncounted(field, self.max_length, at_least=token_limit) from None

    def _max_tokens(self, prompt_length: int, generation: Generation, sampling: Sampling, field: str) -> int:
        """Return how many tokens a choice may generate, within the context and its share of `REPLY_ENTRIES`."""
        entries_per_token = 1 if sampling.logprobs is None else 2 + sampling.logprobs
        share = limits.REPLY_ENTRIES // (generation.choices * entries_per_token)
        if generation.echo:
            share -= prompt_length
        wanted = generation.max_tokens
        if wanted is None or generation.cap_max_tokens:
            ceiling = wanted or max(self._defaults.max_tokens or share, generation.min_tokens)
            wanted = max(1, min(self.max_length - prompt_length, share, ceiling))
        if prompt_length + wanted > self.max_length:
            numbers = f"the prompt has {prompt_length} and the reply may take {wanted}"
            raise ContextOverflow.of(field, self.max_length, prompt_length, numbers)
        if wanted > share:
            message = f"The reply could hold over {limits.REPLY_ENTRIES} tokens and log-probabilities; ask for fewer."
            raise invalid("max_tokens", message, "reply_too_large")
        return wanted


def _prompt_field(prompt: Prompt) -> str:
    """Return the name of the request's field that holds this prompt."""
    return "messages" if isinstance(prompt, Chat) else "prompt"
