"""Reads a model's default sampling parameters and stop tokens, from its JSON files or its GGUF metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.messages import Sampling
from workers.model.description import ModelError
from workers.model.gguf.checkpoint import is_gguf_file, read_header
from workers.model.gguf.settings import generation_config
from workers.model.json_files import read_json

_FILE = "generation_config.json"


@dataclass(frozen=True)
class GenerationDefaults:
    """What applies to a request that does not say otherwise."""

    sampling: Sampling
    max_tokens: int | None
    stop_tokens: frozenset[int]


def read_defaults(folder: Path) -> GenerationDefaults:
    """Read the defaults from a model's folder or GGUF file. Raise `ModelError` for a value that cannot be used."""
    is_gguf = is_gguf_file(folder)
    values = generation_config(read_header(folder)) if is_gguf else read_json(folder, _FILE)
    file = folder if is_gguf else folder / _FILE
    config = read_json(folder, "config.json")

    def number(key: str, default: float, minimum: float, maximum: float) -> Any:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, int | float) or not minimum <= value <= maximum:
            raise ModelError(f"{key} in {file} is {value!r}; it must be a number from {minimum} to {maximum}")
        return value

    greedy = values.get("do_sample") is False
    sampling = Sampling(
        temperature=0.0 if greedy else number("temperature", default=1.0, minimum=0, maximum=100),
        top_k=int(number("top_k", default=0, minimum=-1, maximum=2**31 - 1)),
        top_p=number("top_p", default=1.0, minimum=0, maximum=1),
        min_p=number("min_p", default=0.0, minimum=0, maximum=1),
        repetition_penalty=number("repetition_penalty", default=1.0, minimum=0.01, maximum=100),
    )
    eos_tokens: list[Any] = []
    for section in (values, config, config.get("text_config") or {}):
        eos = section.get("eos_token_id")
        eos_tokens += eos if isinstance(eos, list) else [eos]
    given = [token for token in eos_tokens if token is not None]
    if wrong := [token for token in given if not isinstance(token, int)]:
        raise ModelError(f"eos_token_id in {folder}'s {_FILE} or config.json holds {wrong[0]!r}, which is no token id")
    stop_tokens = frozenset(token for token in given if token >= 0)  # -1 stands for none
    max_tokens = int(number("max_new_tokens", default=0, minimum=0, maximum=2**31)) or None
    return GenerationDefaults(sampling=sampling, max_tokens=max_tokens, stop_tokens=stop_tokens)
