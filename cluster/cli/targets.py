"""Turns a parsed command line into a configuration: that of a file, or that of one model with its flags."""

import os
from pathlib import Path
from typing import Any

from cluster import serve_file
from cluster.cli.flags import CommandLine
from cluster.config import CLUSTER_KEYS, AdapterConfig, ConfigError, ModelConfig, parse_adapter, parse_model
from cluster.hub_client import split_tag
from cluster.serve_file import DEFAULT_ADDRESS, ServeFile
from workers.model.gguf.checkpoint import is_gguf_file

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")


def config_for(line: CommandLine) -> ServeFile:
    """Return the checked Serve config. A lone model is pinned, unless `--idle-timeout` asks for it to be unloaded."""
    if is_config_file(line.target):
        if flags := list(line.spellings.values()):
            raise ConfigError(f"{flags[0]} goes with a model's name; with a file, put the key in the file")
        return serve_file.read(Path(os.path.expanduser(line.target)))
    top = {key: value for key, value in line.keys.items() if key in CLUSTER_KEYS or key in DEFAULT_ADDRESS}
    model = {"model": line.target} | {key: value for key, value in line.keys.items() if key not in top}
    model.setdefault("pinned", model.get("idle_timeout", "off") == "off")
    with line.naming_aliases():
        return serve_file.check(top | {"models": [model]}, origin="the command line")


def model_to_add(line: CommandLine) -> ModelConfig:
    """Return the model for a server that may have another working folder. It is named as it was typed."""
    if is_config_file(line.target):
        raise ConfigError(f"{line.target} is a file, and not a model; apply a config file with `muntin apply`")
    for key, flag in line.spellings.items():
        if key in DEFAULT_ADDRESS:
            raise ConfigError(f"{flag} does not go with `muntin add`; give the server's address with --url")
        if key in CLUSTER_KEYS:
            raise ConfigError(f"{flag} is for the whole server; put {key} in its file, and run `muntin apply`")
    _refuse_api_keys(line)
    with line.naming_aliases():
        typed = parse_model({"model": line.target} | line.keys)
    keys = _with_absolute_path(typed)
    if typed.tokenizer:
        keys["tokenizer"] = _absolute(typed.tokenizer)
    if typed.speculation.model:
        keys["speculative_config"]["model"] = _absolute(typed.speculation.model)
    if typed.adapters:
        keys["adapters"] = [_with_absolute_path(adapter) for adapter in typed.adapters]
    return parse_model(keys)


def adapter_to_add(line: CommandLine) -> AdapterConfig:
    """Return the adapter for a server that may have another working folder. It is named as it was typed."""
    for key, flag in line.spellings.items():
        if key not in AdapterConfig.model_fields:
            raise ConfigError(f"{flag} does not go with --base-model: an adapter takes --name and --model-revision")
    _refuse_api_keys(line)
    with line.naming_aliases():
        typed = parse_adapter({"model": line.target} | line.keys)
    return parse_adapter(_with_absolute_path(typed))


def is_config_file(target: str) -> bool:
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    return os.path.isfile(path) and path.suffix not in _WEIGHT_SUFFIXES and not is_gguf_file(path)


def _refuse_api_keys(line: CommandLine) -> None:
    if line.api_keys:
        raise ConfigError("give the admin key with --admin-key, or in MUNTIN_ADMIN_KEY")


def _with_absolute_path(typed: ModelConfig | AdapterConfig) -> dict[str, Any]:
    """Return the keys that were given. Making the path absolute does not change a name that defaults to it."""
    location = _absolute(typed.model)
    return typed.as_written() | ({} if location == typed.model else {"model": location, "name": typed.name})


def _absolute(location: str) -> str:
    """Make a relative path absolute, and leave a hub id as it is."""
    base, _ = split_tag(location)
    is_relative_path = not os.path.isabs(base) and (base.startswith(".") or os.path.exists(base))
    return str(Path(location).absolute()) if is_relative_path else location
