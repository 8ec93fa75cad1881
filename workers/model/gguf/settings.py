"""Reads from GGUF metadata what a folder keeps in `generation_config.json` and `tokenizer_config.json`."""

from typing import Any

from workers.model.gguf.header import Header
from workers.model.gguf.vocabulary import END_TEXTS, TokenType, Vocabulary

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_SPECIAL_TOKEN_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def generation_config(header: Header) -> dict[str, Any]:
    """Return the default sampling parameters and the end tokens, by the keys of `generation_config.json`."""
    stored = header.scalars("general.sampling.")
    sampling = {name: _as_written(stored[key]) for key, name in _SAMPLING_KEYS.items() if key in stored}
    return sampling | {"eos_token_id": _end_tokens(Vocabulary.read(header))}


def tokenizer_config(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the special tokens and the chat template, by the keys of `tokenizer_config.json`."""
    tokens = {key: text for key, role in _SPECIAL_TOKEN_ROLES.items() if (text := vocabulary.text_of(role))}
    return tokens | {"chat_template": chat_template(vocabulary.header)}


def chat_template(header: Header) -> str | dict[str, str] | None:
    """Return the chat template, or all of them by name if there are several, such as one for tools."""
    stored = header.scalars("tokenizer.chat_template.") | {"default": header.get("tokenizer.chat_template")}
    templates = {name: source for name, source in stored.items() if source and isinstance(source, str)}
    return templates.get("default") if templates.keys() <= {"default"} else templates


def _end_tokens(vocabulary: Vocabulary) -> list[int]:
    control = vocabulary.of_type(TokenType.CONTROL)
    added = control | vocabulary.of_type(TokenType.USER_DEFINED)
    tokens = {vocabulary.id_of(role) for role in ("eos", "eot", "eom")}
    tokens |= set(vocabulary.listed_end_tokens())
    tokens |= {added.get(text) for text in END_TEXTS}
    tokens.add(control.get("</s>"))  # Gemma has it as a tag of HTML.
    if "<|return|>" in added:  # In gpt-oss, <|end|> ends only one message of a reply.
        tokens.discard(added.get("<|end|>"))
    else:
        tokens.add(added.get("<|end|>"))
    return sorted(token for token in tokens if token is not None)


def _as_written(value: Any) -> Any:
    """Undo the rounding to float32, so that 0.95 is not reported as 0.949999988."""
    return float(f"{value:.6g}") if isinstance(value, float) else value
