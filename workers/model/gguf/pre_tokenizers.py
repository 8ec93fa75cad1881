"""How each byte-level tokenizer splits a text before BPE. A GGUF file only names that, in `tokenizer.ggml.pre`.

The patterns are those of the models' own `tokenizer.json`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    normalises_to_nfc: bool = False
    ignores_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt_4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _like_gpt_4o(digits: str, after_word: str = "") -> str:
    """Return a pattern that also starts a word at each capital."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{after_word}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{after_word}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES = {
    PreTokenizer((_GPT_2,)): ("gpt-2",),
    PreTokenizer((_ONE_DIGIT, _GPT_2)): ("refact", "smollm", "starcoder"),  # Granite 3 has the first.
    PreTokenizer((_like_gpt_4(_THREE_DIGITS),)): ("dbrx", "smaug-bpe"),  # Granite 4 has the first.
    PreTokenizer((_like_gpt_4(_THREE_DIGITS),), ignores_merges=True, adds_bos=True): (
        "llama-bpe",
        "llama-v3",
        "llama3",
    ),
    PreTokenizer((_like_gpt_4(_ONE_DIGIT),), normalises_to_nfc=True): ("deepseek-r1-qwen", "qwen2"),
    PreTokenizer((_like_gpt_4(_ONE_DIGIT, letters=r"\p{L}\p{M}"),), normalises_to_nfc=True): ("qwen35",),
    PreTokenizer((_like_gpt_4o(_ONE_DIGIT),), ignores_merges=True, adds_bos=True): ("pixtral", "tekken"),
    PreTokenizer((_like_gpt_4o(_THREE_DIGITS, after_word=f"{_CONTRACTION}?"),), ignores_merges=True): ("gpt-4o",),
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names}
