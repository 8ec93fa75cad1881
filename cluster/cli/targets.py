"""Turns a parsed command line into a configuration: that of a file, or that of one model with its flags."""

import os
from pathlib import Path

from cluster import serve_file
from cluster.cli.flags import CommandLine
from cluster.config import CLUSTER_KEYS, ConfigError, ModelConfig, parse_model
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
    if line.api_keys:
        raise ConfigError("give the admin key with --admin-key, or in MUNTIN_ADMIN_KEY")
    with line.naming_aliases():
        typed = parse_model({"model": line.target} | line.keys)
    keys = typed.as_written()
    for key, location in (("model", typed.model), ("tokenizer", typed.tokenizer)):
        if location and _is_relative_path(location):
            keys[key] = str(Path(location).absolute())
    if keys["model"] != typed.model:
        keys["name"] = typed.name
    return parse_model(keys)


def is_config_file(target: str) -> bool:
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    return os.path.isfile(path) and path.suffix not in _WEIGHT_SUFFIXES and not is_gguf_file(path)


def _is_relative_path(location: str) -> bool:
    base, _ = split_tag(location)
    return not os.path.isabs(base) and (base.startswith(".") or os.path.exists(base))
