"""Reading a model's tokenizer as transformers' `AutoTokenizer` does.

`AutoTokenizer` itself imports torch, which a model's deployment must not. The tokenizer classes do not, so only the
choice among them is made here, for the families that are served.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from workers.description import ModelError
from workers.folder import read_json

TOKENIZER = "tokenizer.json"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

_CONVERTIBLE = (("tekken.json",), ("tokenizer.model",), ("tiktoken.model",), ("vocab.json", "merges.txt"))
"""Without a `tokenizer.json`, transformers converts one of these sets of files."""

_GENERIC = "TokenizersBackend"
"""This class takes `tokenizer.json` as it stands. The others take its vocabulary, and split text in their own way."""

_FAMILY_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neo": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
_GENERIC_FAMILIES = {"granite", "mistral", "mistral3", "ministral", "ministral3"}
"""For these, transformers passes over the class that the files name."""


def vocabulary_files(exists: Callable[[str], bool], where: str) -> list[str]:
    """Name the files that the vocabulary may be read from. Raises if there are none."""
    if exists(TOKENIZER):
        return [TOKENIZER]
    if names := [name for group in _CONVERTIBLE if all(map(exists, group)) for name in group]:
        return names
    forms = ", ".join(" with ".join(group) for group in _CONVERTIBLE)
    raise ModelError(f"{where} has no {TOKENIZER}, nor any of these: {forms}")


def load_tokenizer(folder: Path) -> Any:
    """Return the folder's tokenizer, with the tokens that its settings add. No code from the folder is run."""
    import transformers  # a second that only those who tokenise should spend

    files = vocabulary_files(lambda name: (folder / name).is_file(), where=str(folder))
    try:
        chosen: Any = getattr(transformers, _class_name(folder, files), None)
        if transformers.TokenizersBackend not in getattr(chosen, "__mro__", ()):  # such as one in the folder's own code
            chosen = transformers.TokenizersBackend
        tokenizer = chosen.from_pretrained(folder, local_files_only=True)
    except ModelError:
        raise
    except Exception as error:  # the parsers raise plain exceptions
        raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # a class that finds none of its files starts empty
        raise ModelError(f"the tokenizer in {folder} cannot be read: {chosen.__name__} finds no vocabulary in {files}")
    return tokenizer


def _class_name(folder: Path, files: list[str]) -> str:
    config = read_json(folder, "config.json")
    family = config.get("model_type", "")
    named = read_json(folder, "tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class")
    if family == "qwen2":  # whose published files often name a wrong class
        return _FAMILY_CLASSES[family]
    if family in _GENERIC_FAMILIES and files != ["vocab.json", "merges.txt"]:  # which the generic class cannot read
        return _GENERIC
    name = str(named or _FAMILY_CLASSES.get(family, _GENERIC)).removesuffix("Fast")
    if name == "LlamaTokenizer" and files == [TOKENIZER] and b'"ByteLevel"' in (folder / TOKENIZER).read_bytes():
        return _GENERIC  # that class would treat a byte-level vocabulary as SentencePiece's
    return name
