"""What a model's own files say about generating."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.messages import Sampling
from workers.model.description import ModelError
from workers.model.folder import read_json

_FILE = "generation_config.json"


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Sampling
    max_tokens: int | None
    stop_tokens: frozenset[int]


def read_defaults(folder: Path) -> GenerationDefaults:
    values, config = read_json(folder, _FILE), read_json(folder, "config.json")

    def number(key: str, default: float, least: float, most: float) -> Any:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, int | float) or not least <= value <= most:
            raise ModelError(f"{key} in {folder / _FILE} is {value!r}; it must be a number from {least} to {most}")
        return value

    sampling = Sampling(
        temperature=0.0 if values.get("do_sample") is False else number("temperature", 1.0, 0, 100),
        top_k=int(number("top_k", 0, -1, 2**31 - 1)),
        top_p=number("top_p", 1.0, 0, 1),
        min_p=number("min_p", 0.0, 0, 1),
        repetition_penalty=number("repetition_penalty", 1.0, 0.01, 100),
    )
    ends = (section.get("eos_token_id") for section in (values, config, config.get("text_config") or {}))
    tokens = (token for end in ends for token in (end if isinstance(end, list) else [end]))
    given = [token for token in tokens if token is not None]
    if wrong := [token for token in given if not isinstance(token, int)]:
        raise ModelError(f"eos_token_id in {folder}'s {_FILE} or config.json holds {wrong[0]!r}, which is no token id")
    stop_tokens = frozenset(token for token in given if token >= 0)  # -1 stands for none
    return GenerationDefaults(sampling, int(number("max_new_tokens", 0, 0, 2**31)) or None, stop_tokens)
