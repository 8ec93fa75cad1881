"""Parses the words that name a model or a file, with the configuration keys that come as flags before or after it.

typer does not know these flags, since it would take the slow import of the configuration to list them.
"""

import difflib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from cluster.cli import vllm_flags
from cluster.config import CLUSTER_KEYS, ConfigError, ModelConfig
from cluster.config import parse as parse_args
from cluster.serve_file import DEFAULT_ADDRESS

KEY_OF_FLAG = {
    f"--{key.replace('_', '-')}": key for key in (*ModelConfig.model_fields, *CLUSTER_KEYS, *DEFAULT_ADDRESS)
}
KEY_OF_FLAG |= vllm_flags.ALIASES

_SWITCHES = ("pinned", "wait_for_pinned", "weight_cache", "elastic_cache")

_NESTED_PREFIXES = ("--speculative-config.", "-sc.")
"""As in vLLM, a flag may set one key of `speculative_config`, as in `--speculative-config.method ngram`."""


@dataclass
class CommandLine:
    """The values in `keys` stay text, which the configuration converts. A switch without a value is true."""

    target: str = ""
    keys: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # the flag that gave each key
    api_keys: list[str] = field(default_factory=list, repr=False)

    @contextmanager
    def naming_aliases(self) -> Iterator[None]:
        """Add to a `ConfigError` which flag gave a key that it names, where the two differ."""
        try:
            yield
        except ConfigError as error:
            aliases = {key: flag for key, flag in self.spellings.items() if flag in vllm_flags.ALIASES}
            notes = [f"{flag} sets {key}" for key, flag in aliases.items() if f" {key} is " in str(error)]
            raise ConfigError("\n".join([str(error), *notes])) from None


def parse(words: list[str]) -> CommandLine:
    """Parse the target, and flags of the forms `--a-b 1`, `--a-b=1` and `--a-b`. Raise `ConfigError` for a mistake."""
    _refuse_flags_without_equivalent(words)
    line = CommandLine()
    has_model_flag = "--model" in map(_flag_in, words)
    rest = deque(words)
    flag = ""
    while rest:
        word = rest.popleft()
        if word.startswith("--") or _is_short_flag(word):
            flag = _flag_in(word)
            value = word.partition("=")[2] if "=" in word else None
            is_target_ahead = not line.target and not has_model_flag
            if flag == "--api-key":
                line.api_keys += _take_api_keys(rest, is_target_ahead) if value is None else [value]
            elif flag == "--lora-modules":
                _set(line, flag, "adapters", _take_adapters(rest, is_target_ahead) if value is None else [value])
            elif flag.startswith(_NESTED_PREFIXES):
                _set_nested(line, flag, _take_value(rest, flag, "", is_target_ahead) if value is None else value)
            elif key := KEY_OF_FLAG.get(flag):
                _set(line, flag, key, _take_value(rest, flag, key, is_target_ahead) if value is None else value)
            elif flag not in vllm_flags.ALWAYS_ON:
                raise ConfigError(_explain_unknown(flag))
            elif value is not None:
                raise ConfigError(f"{flag} is always on, and takes no value")
        elif not line.target and not word.startswith("-") and not (has_model_flag and flag == "--api-key"):
            line.target = word
        else:
            raise ConfigError(_explain_stray(word, last_flag=flag))
    _take_model_flag(line)
    return line


def _flag_in(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _is_short_flag(word: str) -> bool:
    return _flag_in(word) in vllm_flags.ALIASES or word.startswith(_NESTED_PREFIXES)


def _refuse_flags_without_equivalent(words: list[str]) -> None:
    advice = vllm_flags.WITHOUT_EQUIVALENT
    if refused := [flag for flag in dict.fromkeys(map(_flag_in, words)) if flag in advice]:
        raise ConfigError("\n".join(advice[flag] for flag in refused))


def _is_value_next(rest: deque[str]) -> bool:
    return bool(rest) and not rest[0].startswith("--") and not _is_short_flag(rest[0])


def _take_api_keys(rest: deque[str], is_target_ahead: bool) -> list[str]:
    """Take all words up to the next flag, as vLLM does. Before the target, take only one."""
    keys: list[str] = []
    while _is_value_next(rest) and not (keys and is_target_ahead):
        keys.append(rest.popleft())
    if not keys:
        raise ConfigError("--api-key needs a key")
    return keys


def _take_adapters(rest: deque[str], is_target_ahead: bool) -> list[str]:
    """Take all words up to the next flag, as vLLM does. Before the target, take only those of the forms it knows."""
    adapters: list[str] = []
    while _is_value_next(rest) and (not is_target_ahead or "=" in rest[0] or rest[0].startswith("{")):
        adapters.append(rest.popleft())
    if not adapters:
        raise ConfigError("--lora-modules needs an adapter, as name=path")
    return adapters


def _take_value(rest: deque[str], flag: str, key: str, is_target_ahead: bool) -> str | bool:
    """Take the next word as the key's value, unless it is the target after a switch, as in `--pinned MODEL`."""
    if key in _SWITCHES and not (_is_value_next(rest) and (not is_target_ahead or _accepts(key, rest[0]))):
        return True
    if not _is_value_next(rest):
        raise ConfigError(f"{flag} needs a value")
    return rest.popleft()


def _accepts(key: str, value: Any) -> bool:
    model = {"model": "any"}
    with suppress(ConfigError):
        parse_args({key: value, "models": [model]} if key in CLUSTER_KEYS else {"models": [model | {key: value}]})
        return True
    return False


def _set(line: CommandLine, flag: str, key: str, value: str | bool | list[str]) -> None:
    if earlier := line.spellings.get(key):
        raise ConfigError(f"{flag} is given twice" if earlier == flag else f"{earlier} and {flag} both set {key}")
    line.keys[key] = value
    line.spellings[key] = flag


def _set_nested(line: CommandLine, flag: str, value: str | bool) -> None:
    keys = line.keys.setdefault("speculative_config", {})
    key = flag.partition(".")[2].replace("-", "_")
    if not isinstance(keys, dict):
        raise ConfigError(f"{line.spellings['speculative_config']} and {flag} both set speculative_config")
    if key in keys:
        raise ConfigError(f"{flag} is given twice")
    keys[key] = value
    line.spellings["speculative_config"] = flag


def _explain_unknown(flag: str) -> str:
    if flag == "--admin-key":
        return "a server takes its admin key only from MUNTIN_ADMIN_KEY"
    close = difflib.get_close_matches(flag, [*KEY_OF_FLAG, "--api-key"], n=1, cutoff=0.7)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"unknown flag {flag}{hint}; --help lists the flags"


def _explain_stray(word: str, last_flag: str) -> str:
    if word.startswith("-"):
        return _explain_unknown(_flag_in(word))
    if last_flag == "--served-model-name":
        return f"{word!r} is one word too many: a model has only one name"
    if last_flag == "--adapters":
        return f"{word!r} is one word too many: separate adapters with commas, as in --adapters a=path,b=path"
    if last_flag == "--api-key":  # The word may be a key, so it is not shown.
        return f"a word after {last_flag} follows no flag; give each key an --api-key of its own"
    return f"{word!r} follows no flag; to serve several models, list them in a file"


def _take_model_flag(line: CommandLine) -> None:
    """Make `--model` the target, and see that there is exactly one."""
    model = line.keys.pop("model", None)
    line.spellings.pop("model", None)
    if model and line.target:
        raise ConfigError(f"the model is already {line.target}; --name sets what clients call it")
    if model:
        line.target = model
    if not line.target:
        raise ConfigError("name a model or a file; every word here is a flag or a flag's value")
