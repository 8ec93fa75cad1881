"""Turns a request for vectors or scores into checked token ids, and an engine's results into what was asked for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cluster.errors import ApiError, invalid
from cluster.serving import limits, tiktoken_ids
from cluster.serving.input_tokenizer import BareTokens, InputTokenizer, SpecialTokenFrame, share_room
from cluster.serving.model import TokenizingModel
from cluster.serving.pooling_messages import TO_THE_LIMIT, EmbeddingQuery, PoolingQuery, RerankQuery
from workers.messages import PoolingRequest
from workers.model.description import ModelDescription, ModelError
from workers.model.pooling import ModelTask
from workers.model.sentence_transformers import read_text_settings

_PROMPTS_OF_TYPE = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), ("document", "passage", "corpus")),
}
"""The names that checkpoints give the prompt for each `input_type`. Any other type is itself a prompt's name."""

_NO_FRAME = SpecialTokenFrame()

BareInput = tuple[Sequence[int], ...]
"""The tokens of an input's text, or of its query and its document."""


@dataclass(frozen=True)
class CheckedInputs:
    """All the inputs of a request. They are put together only as they are sent, since each repeats any query."""

    inputs: list[BareInput]
    lengths: list[int]  # with the special tokens
    frame: SpecialTokenFrame
    has_token_types: bool
    unpooled: int

    @cached_property
    def tokens(self) -> int:
        return sum(self.lengths)

    def request(self, part: slice, tenant: str) -> PoolingRequest:
        inputs = self.inputs[part]
        return PoolingRequest(
            id="",  # `Replicas` gives each attempt its own.
            inputs=list(map(self.frame.tokens, inputs)),
            token_types=list(map(self.frame.token_types, inputs)) if self.has_token_types else None,
            unpooled=self.unpooled,
            tenant=tenant,
            total_tokens=self.tokens,
        )


class ServedPoolingModel(TokenizingModel):
    """The text side of an embedder or a reranker: its tokenizer and its prompts. It holds no weights."""

    def __init__(self, folder: Path, description: ModelDescription, tokenizer: Path | None = None) -> None:
        super().__init__(folder, description.vocabulary, description.max_length, tokenizer)
        assert description.pooler
        self.task = description.task
        self._is_normalised = description.pooler.is_normalised
        self._dimensions = description.pooler.dimensions(description.hidden)
        self._settings = read_text_settings(folder)
        self._texts = InputTokenizer(self.tokenizer, lower_case=self._settings.lower_case)
        self._frame = SpecialTokenFrame.of(self.tokenizer, texts=2 if self.task is ModelTask.RERANK else 1)
        if self.max_length < (least := self._frame.shortest_input):
            raise ModelError(f"max_model_len must be at least {least}, since it counts the special tokens")

        # A model with one token type, such as XLM-RoBERTa, is given none, whatever its tokenizer's template says.
        known_types = description.token_types.shape[0] if description.token_types else 1
        input_names = self.tokenizer.pretrained.init_kwargs.get("model_input_names", ["token_type_ids"])
        highest_type = self._frame.highest_type
        self._has_token_types = known_types > 1 and highest_type > 0 and "token_type_ids" in input_names
        if self._has_token_types and highest_type >= known_types:
            raise ModelError(f"the tokenizer gives token type {highest_type}, and the model has only {known_types}")

    def prepare(self, query: PoolingQuery) -> CheckedInputs:
        """Tokenise and check every input. All that can refuse a request runs here, before any of it is computed."""
        if isinstance(query, RerankQuery):
            return self._checked(self._pairs(query), self._frame, field="documents")
        if query.dimensions and query.dimensions > self._dimensions:
            raise invalid("dimensions", f"dimensions is {query.dimensions}, but this model has {self._dimensions}.")
        if isinstance(query.inputs[0], str):
            return self._prepare_texts(query, query.inputs)  # type: ignore[arg-type]
        return self._prepare_ids(query, query.inputs)  # type: ignore[arg-type]

    def finish(self, pooled: NDArray[np.float32], query: PoolingQuery) -> NDArray[np.float32]:
        """Return the scores of a reranker's logits, or an embedder's vectors at the length that was asked for."""
        if isinstance(query, RerankQuery):
            logits = pooled[:, 0] if pooled.shape[1] == 1 else pooled[:, 1] - pooled[:, 0]
            return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))), np.float32)
        if query.dimensions in (None, self._dimensions):
            return pooled
        vectors = pooled[:, : query.dimensions]
        if self._is_normalised:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _prepare_texts(self, query: EmbeddingQuery, texts: Sequence[str]) -> CheckedInputs:
        frame = _NO_FRAME if query.add_special_tokens is False else self._frame
        prompt = self._prompt(query.prompt_name, query.input_type)
        room = self._room(query.truncate_to, frame)
        encoded = self._texts.encode(texts, enough=room, prompt=prompt, count=query.truncate_to is None)
        inputs = self._singles(encoded, query, frame)
        return self._checked(inputs, frame, field="input", unpooled=self._unpooled(prompt, frame))

    def _prepare_ids(self, query: EmbeddingQuery, inputs: Sequence[list[int]]) -> CheckedInputs:
        frame = self._frame
        if empty := [index for index, ids in enumerate(inputs) if not ids]:
            raise _no_tokens("input", empty[0])
        has_frame = not query.add_special_tokens and all(map(frame.surrounds, inputs))
        if query.may_be_tiktoken and query.add_special_tokens is None and not has_frame:
            self._refuse_mixed_ids(inputs)
            if sum(map(len, inputs)) > limits.POOLING_TOKENS:
                raise _too_many_tokens("input")
            return self._prepare_texts(query, tiktoken_ids.decode(inputs))
        if query.prompt_name or (query.input_type and self._prompt(None, query.input_type)):
            field = "prompt_name" if query.prompt_name else "input_type"
            raise invalid(field, f"{field} puts a prompt before a text, so it does not go with token ids.")
        if not (has_frame or query.add_special_tokens):
            frame = _NO_FRAME
        bare = (BareTokens(frame.strip(ids) if has_frame else ids) for ids in inputs)
        return self._checked(self._singles(bare, query, frame), frame, field="input")

    def _refuse_mixed_ids(self, inputs: Sequence[list[int]]) -> None:
        """Refuse inputs of which only some have the special tokens. They are the model's own ids, with a mistake."""
        has_frame = list(map(self._frame.surrounds, inputs))
        if any(has_frame):
            field = f"input.{has_frame.index(False)}"
            raise invalid(field, f"{field} lacks the special tokens that other inputs have; see add_special_tokens.")

    def _singles(
        self, encoded: Iterable[BareTokens], query: EmbeddingQuery, frame: SpecialTokenFrame
    ) -> Iterator[BareInput]:
        room = self._room(query.truncate_to, frame)
        for index, (ids, is_whole) in enumerate(encoded):
            if query.truncate_to is None and (len(ids) > room or not is_whole):
                raise self._too_long(f"input.{index}", f"input {index}", len(ids) + len(frame), is_whole)
            yield (self._texts.cut(ids, room),)

    def _pairs(self, query: RerankQuery) -> Iterator[BareInput]:
        frame = self._frame
        room = self._room(query.truncate_to, frame)
        may_cut = query.truncate_to is not None or query.max_document_tokens is not None
        (question,) = self._texts.encode([query.query], enough=room, prompt=self._prompt(None, None), count=True)
        if not may_cut and (len(question.ids) > room or not question.is_whole):
            raise self._too_long("query", "the query", len(question.ids) + len(frame), question.is_whole)
        # A document is read until it is known to be the longer of the two, which decides who keeps an odd token.
        enough = max(room, min(len(question.ids), 4 * room))
        documents = self._texts.encode(query.inputs, enough=enough, count=not may_cut)
        for index, (ids, is_whole) in enumerate(documents):
            if not may_cut and (len(question.ids) + len(ids) > room or not is_whole):
                length = len(question.ids) + len(ids) + len(frame)
                raise self._too_long(f"documents.{index}", f"document {index} with the query", length, is_whole)
            first, second = share_room(len(question.ids), min(len(ids), query.max_document_tokens or len(ids)), room)
            asked = question.ids if first == len(question.ids) else self._texts.cut(question.ids, first)
            yield asked, self._texts.cut(ids, second)

    def _checked(
        self, inputs: Iterable[BareInput], frame: SpecialTokenFrame, field: str, unpooled: int = 0
    ) -> CheckedInputs:
        """Gather the inputs, and stop at the first that the engine cannot take or that passes the request's limit."""
        kept, lengths = [], []
        total = 0
        specials = len(frame)
        for index, texts in enumerate(inputs):
            length = specials + sum(map(len, texts))
            if not length:
                raise _no_tokens(field, index)
            for ids in texts:
                self._check_ids(f"{field}.{index}", ids)
            total += length
            if total > limits.POOLING_TOKENS:
                raise _too_many_tokens(field)
            kept.append(texts)
            lengths.append(length)
        has_token_types = self._has_token_types and frame is self._frame
        return CheckedInputs(kept, lengths, frame=frame, has_token_types=has_token_types, unpooled=unpooled)

    def _room(self, truncate_to: int | None, frame: SpecialTokenFrame) -> int:
        """Return how many tokens of text an input may have."""
        if truncate_to is None or truncate_to == TO_THE_LIMIT:
            return self.max_length - len(frame)
        if truncate_to < (least := frame.shortest_input):
            message = f"truncate_prompt_tokens must be at least {least}, since it counts the special tokens."
            raise invalid("truncate_prompt_tokens", message)
        return min(truncate_to, self.max_length) - len(frame)

    def _prompt(self, name: str | None, input_type: str | None) -> str:
        """Return the text that goes before each input."""
        prompts = self._settings.prompts
        if name is not None:
            if name not in prompts and name not in ("query", "document"):  # Every model has these two, if only empty.
                known = f"its prompts are {', '.join(map(repr, prompts))}" if prompts else "it has none"
                raise invalid("prompt_name", f"This model has no prompt {name[:100]!r}; {known}.")
            return prompts.get(name, "")
        if input_type in _PROMPTS_OF_TYPE:
            return next(filter(None, map(prompts.get, _PROMPTS_OF_TYPE[input_type])), "")
        return prompts.get(input_type or "", prompts.get(self._settings.default_prompt or "", ""))

    def _unpooled(self, prompt: str, frame: SpecialTokenFrame) -> int:
        """Return how many first tokens pooling leaves out: those of the prompt alone, without a closing special one."""
        if self._settings.pools_prompt or not prompt:
            return 0
        (bare,) = self._texts.encode([prompt], enough=self.max_length)
        ids = frame.tokens([bare.ids])
        return len(ids) - (bool(ids) and ids[-1] in self.tokenizer.special)

    def _too_long(self, field: str, subject: str, length: int, is_whole: bool) -> ApiError:
        if length > self.max_length:
            size = f"{'' if is_whole else 'at least '}{length} tokens"
        else:
            size = f"over {limits.INPUT_CHARACTERS} characters"
        message = (
            f"This model's maximum context length is {self.max_length} tokens, but {subject} has {size}. "
            "Shorten it, or set truncate_prompt_tokens to -1."
        )
        return invalid(field, message, "context_length_exceeded")


def _too_many_tokens(field: str) -> ApiError:
    counting = ", counting the query once for each document" if field == "documents" else ""
    message = f"The request is over the limit of {limits.POOLING_TOKENS} tokens{counting}; send it in parts."
    return invalid(field, message, "request_too_large")


def _no_tokens(field: str, index: int) -> ApiError:
    return invalid(f"{field}.{index}", f"{field}.{index} has no tokens.")
