"""Reads a model's tokenizer, from `tokenizer.json`, from the older files that transformers converts, or from GGUF.

A `tokenizer.json` is taken as it stands, since the model was trained with it. For the older files the class is chosen
as `AutoTokenizer` would choose it. That class itself imports torch, which a model's deployment must not.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workers.model.description import ModelError
from workers.model.folder import gguf_file
from workers.model.gguf.checkpoint import read_header
from workers.model.gguf.settings import chat_template, tokenizer_config
from workers.model.gguf.vocabulary import Vocabulary, build_tokenizer, check_tokenizer
from workers.model.json_files import read_json
from workers.model.sentence_transformers import transformer_folder

TOKENIZER = "tokenizer.json"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

MIN_FIT = 0.9
"""The share of its tokens in which a tokenizer must agree with a model. Embeddings are often padded a little."""

_CONVERTIBLE = (
    ("tekken.json",),
    ("tokenizer.model",),
    ("tiktoken.model",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
    ("sentencepiece.bpe.model",),
)
"""Without a `tokenizer.json`, transformers converts one of these sets of files."""

_GENERIC_CLASS = "TokenizersBackend"
"""This class takes `tokenizer.json` as it stands. The others take its vocabulary, and split text in their own way."""

_FAMILY_CLASSES = {
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neo": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "qwen3_5_moe": "Qwen3_5Tokenizer",
    "qwen3_5_moe_text": "Qwen3_5Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
_GENERIC_FAMILIES = {"granite", "mistral", "mistral3", "ministral", "ministral3", "mixtral"}
"""For these families, transformers ignores the class that the files name."""
_MISNAMED_FAMILIES = {"qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"}
"""Their published files often name a wrong class, so transformers takes the family's own."""


def vocabulary_files(exists: Callable[[str], bool], where: str) -> list[str]:
    """Name the files that the vocabulary may be read from. Raises if there are none."""
    if names := present_vocabulary_files(exists):
        return names
    forms = ", ".join(" with ".join(group) for group in _CONVERTIBLE)
    raise ModelError(f"{where} has no {TOKENIZER}, nor any of these: {forms}. Set the key `tokenizer` to where one is")


def check_vocabulary(folder: Path) -> None:
    """Raise `ModelError` if there is no vocabulary of a known kind, without reading it."""
    folder = transformer_folder(folder)
    if file := gguf_with_vocabulary(folder):
        check_tokenizer(read_header(file))
    else:
        vocabulary_files(lambda name: (folder / name).is_file(), where=str(folder))


def check_fit(ids: Mapping[str, int], model: Path, vocabulary: int) -> None:
    """Raise `ModelError` if the key `tokenizer`, which gave these `ids`, plainly names another model's."""
    advice = "it must name the tokenizer that the model was trained with"
    if not MIN_FIT * vocabulary <= len(ids) <= vocabulary / MIN_FIT:
        raise ModelError(f"the key `tokenizer` gives {len(ids):,} tokens, and the model has {vocabulary:,}; {advice}")
    if file := gguf_file(model):
        stored = Vocabulary.read(read_header(file)).tokens
        if sum(ids.get(text) == token for token, text in enumerate(stored)) < MIN_FIT * len(stored):
            raise ModelError(f"the key `tokenizer` gives other token ids than {file.name} has; {advice}")


def check_pairs(folder: Path, padding_token: object) -> None:
    """Raise `ModelError` unless a decoder that reranks can score the last token of a pair as its tokenizer joins it."""
    folder = transformer_folder(folder)
    tokenizer = load_backend(folder)
    tokenizer.no_padding()
    if tokenizer.encode("a", "b").ids[-1:] == [padding_token]:
        raise ModelError(
            "the tokenizer ends each input with the pad_token_id of config.json, so the model was trained to score "
            "the token before that one; such a reranker is not supported"
        )
    file = folder / "chat_template.jinja"
    settings = read_json(folder, "tokenizer_config.json")
    template = file.read_text(errors="replace") if file.is_file() else str(settings.get("chat_template"))
    if all(re.search(f"['\"]{role}['\"]", template) for role in ("query", "document")):
        raise ModelError("the chat template joins a query and a document; a reranker that needs one is not supported")


def has_chat_template(folder: Path) -> bool:
    if file := gguf_with_vocabulary(folder):
        return bool(chat_template(read_header(file)))
    settings = (read_json(folder, name) for name in ("tokenizer_config.json", "chat_template.json"))
    return (folder / "chat_template.jinja").is_file() or any(values.get("chat_template") for values in settings)


def import_transformers() -> None:
    """Import now what `load_tokenizer` would import at its first call, which takes a second."""
    import transformers

    transformers.TokenizersBackend  # noqa: B018  # The package imports its modules only as they are used.


def load_tokenizer(folder: Path) -> Any:
    """Return the folder's tokenizer, with the tokens that its settings add. No code from the folder is run."""
    import transformers  # The import takes a second, which only those who tokenise should spend.

    folder = transformer_folder(folder)
    if file := gguf_with_vocabulary(folder):
        vocabulary = Vocabulary.read(read_header(file))
        backend = build_tokenizer(vocabulary)
        return transformers.TokenizersBackend(tokenizer_object=backend, **tokenizer_config(vocabulary))
    files = vocabulary_files(lambda name: (folder / name).is_file(), where=str(folder))
    try:
        tokenizer_class: Any = getattr(transformers, _class_name(folder, files), None)
        if transformers.TokenizersBackend not in getattr(tokenizer_class, "__mro__", ()):
            # The class is unknown or of another kind, such as one in the folder's own code.
            tokenizer_class = transformers.TokenizersBackend
        tokenizer = tokenizer_class.from_pretrained(folder, local_files_only=True)
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The parsers raise plain exceptions, and a panic in one is not even that.
        raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # A class that finds none of its files starts empty.
        cause = f"{tokenizer_class.__name__} finds no vocabulary in {files}"
        raise ModelError(f"the tokenizer in {folder} cannot be read: {cause}")
    return tokenizer


def load_backend(folder: Path) -> Any:
    """Return the `tokenizers.Tokenizer` alone. This spares most workers the pause of importing transformers."""
    from tokenizers import Tokenizer

    folder = transformer_folder(folder)
    if file := gguf_with_vocabulary(folder):
        return build_tokenizer(Vocabulary.read(read_header(file)))
    if (folder / TOKENIZER).is_file():
        backend = Tokenizer.from_file(str(folder / TOKENIZER))
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        if added.issuperset(_tokens_in_settings(folder)):
            return backend
    return load_tokenizer(folder).backend_tokenizer


def present_vocabulary_files(exists: Callable[[str], bool]) -> list[str]:
    if exists(TOKENIZER):
        return [TOKENIZER]
    return [name for group in _CONVERTIBLE if all(map(exists, group)) for name in group]


def gguf_with_vocabulary(folder: Path) -> Path | None:
    """Return the GGUF file to read the tokenizer from, unless the folder has the tokenizer's own files."""
    return None if present_vocabulary_files(lambda name: (folder / name).is_file()) else gguf_file(folder)


def _tokens_in_settings(folder: Path) -> Iterator[str]:
    """Yield the tokens that the settings files name, which transformers adds if `tokenizer.json` lacks them."""
    yield from read_json(folder, "added_tokens.json")
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        for key, value in read_json(folder, name).items():
            if key.endswith(("_token", "_tokens", "_tokens_decoder")):
                yield from _texts_in(value)


def _texts_in(tokens: Any) -> Iterator[str]:
    """Yield each token's text. A token is a string or an object with `content`, and may be in a list or a mapping."""
    if isinstance(tokens, dict):
        tokens = tokens.get("content", list(tokens.values()))
    if isinstance(tokens, str):
        yield tokens
    elif isinstance(tokens, list):
        for token in tokens:
            yield from _texts_in(token)


def _class_name(folder: Path, files: list[str]) -> str:
    """Return the name of the transformers class that should read `files`."""
    if files == [TOKENIZER]:
        return _GENERIC_CLASS
    config = read_json(folder, "config.json")
    family = config.get("model_type", "")
    named = read_json(folder, "tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class")
    if family in _MISNAMED_FAMILIES:
        return _FAMILY_CLASSES[family]
    generic_can_read = files != ["vocab.json", "merges.txt"]
    if family in _GENERIC_FAMILIES and generic_can_read:
        return _GENERIC_CLASS
    return str(named or _FAMILY_CLASSES.get(family, _GENERIC_CLASS)).removesuffix("Fast")
