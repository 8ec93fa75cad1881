"""Checks that a draft model has its target's tokenizer, by comparing the ids that the two give their tokens.

A draft model only ever sees token ids, so the way in which its tokenizer splits text does not matter.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from workers.model.description import ModelError
from workers.model.gguf.checkpoint import read_header
from workers.model.gguf.vocabulary import TokenType, Vocabulary
from workers.model.sentence_transformers import transformer_folder
from workers.model.tokenizer_files import gguf_with_vocabulary, load_backend, present_vocabulary_files

_ADVICE = "a draft model needs the same tokenizer, as the smaller models of a family usually have"


@dataclass(frozen=True)
class _Tokens:
    texts: dict[int, str]  # by id
    added: frozenset[int]  # control tokens and the like, which the models of a family often add or rename

    @classmethod
    def read(cls, folder: Path) -> Self:
        folder = transformer_folder(folder)
        if file := gguf_with_vocabulary(folder):
            vocabulary = Vocabulary.read(read_header(file))
            added = (token for token, its_type in enumerate(vocabulary.types) if its_type != TokenType.NORMAL)
            return cls(texts=dict(enumerate(vocabulary.tokens)), added=frozenset(added))
        if not present_vocabulary_files(lambda name: (folder / name).is_file()):
            return cls(texts={}, added=frozenset())
        try:
            tokenizer = load_backend(folder)
        except ModelError:
            raise
        except Exception as error:  # The parser raises plain exceptions.
            raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
        texts = {token: text for text, token in tokenizer.get_vocab().items()}
        return cls(texts=texts, added=frozenset(tokenizer.get_added_tokens_decoder()))


def check_same_tokens(target: Path, drafter: Path) -> None:
    """Raise `ModelError` unless the tokenizers in two folders or GGUF files agree.

    They may differ in padding, and in added tokens that only one of them has.
    """
    ours, theirs = _Tokens.read(target), _Tokens.read(drafter)
    if not theirs.texts:
        raise ModelError("it has no tokenizer to compare with the model's")
    added = ours.added | theirs.added
    ordinary = (ours.texts.keys() | theirs.texts.keys()) - added
    if unequal := [token for token in ordinary if ours.texts.get(token) != theirs.texts.get(token)]:
        token = min(unequal)
        raise ModelError(
            f"it has another tokenizer than the model: {len(unequal):,} of {len(ordinary):,} tokens differ, such as "
            f"token {token}, which is {_show(theirs, token)} in the drafter and {_show(ours, token)} in the model; "
            f"{_ADVICE}"
        )
    their_ids = {theirs.texts[token]: token for token in added & theirs.texts.keys()}
    for token in sorted(added & ours.texts.keys()):
        text = ours.texts[token]
        if theirs.texts.get(token) != text and text in their_ids and not _is_placeholder(text):
            raise ModelError(
                f"it has another tokenizer than the model: {text!r} is token {their_ids[text]} in the drafter and "
                f"token {token} in the model; {_ADVICE}"
            )


def _is_placeholder(text: str) -> bool:
    """Say whether a token only keeps an id free. Llama 3's releases number theirs differently."""
    return any(word in text.lower() for word in ("reserved", "unused", "place"))


def _show(tokens: _Tokens, token: int) -> str:
    return repr(tokens.texts[token]) if token in tokens.texts else "missing"
