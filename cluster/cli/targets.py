"""Reads the target of `serve` and `check`: a Serve config file, or one model with its config keys as flags."""

import os
from pathlib import Path
from typing import Any

from cluster import serve_file
from cluster.config import ClusterConfig, ConfigError
from cluster.serve_file import ServeFile
from workers.model.gguf.checkpoint import is_gguf_file

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")


def read(target: str, flags: list[str]) -> ServeFile:
    """Return the checked Serve config for a target and the flags that follow it."""
    if target.startswith("--"):
        raise ConfigError(f"name the model or the file before {target}")
    if is_config_file(target):
        if flags:
            raise ConfigError(f"{flags[0]} goes with a model's name; with a file, put the key in the file")
        return serve_file.read(Path(os.path.expanduser(target)))
    return _config_for_one_model(target, _parse_flags(flags))


def is_config_file(target: str) -> bool:
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return True
    return os.path.isfile(path) and path.suffix not in _WEIGHT_SUFFIXES and not is_gguf_file(path)


def _config_for_one_model(target: str, keys: dict[str, Any]) -> ServeFile:
    """Build a Serve config that pins one model. `keys` has the keys of the cluster and of the model, mixed."""
    if "model" in keys:
        raise ConfigError(f"the model is already {target}; --name sets what clients call it")
    cluster_keys = ClusterConfig.model_fields.keys() - {"models"}
    args = {key: value for key, value in keys.items() if key in cluster_keys}
    model_keys = {key: value for key, value in keys.items() if key not in cluster_keys}
    args["models"] = [{"model": target, "pinned": True} | model_keys]
    application = {"name": "muntin", "import_path": serve_file.IMPORT_PATHS[0], "args": args}
    return serve_file.check({"applications": [application]}, origin="the command line")


def _parse_flags(flags: list[str]) -> dict[str, Any]:
    """Parse `--a-b 1`, `--a-b=1`, or `--a-b` alone for true. The values stay text, which the config converts."""
    keys: dict[str, Any] = {}
    key_awaiting_value = None
    for word in flags:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            key = name.replace("-", "_")
            if key in keys:
                raise ConfigError(f"--{name} is given twice")
            keys[key] = value if equals else True
            key_awaiting_value = None if equals else key
        elif key_awaiting_value:
            keys[key_awaiting_value] = word
            key_awaiting_value = None
        else:
            raise ConfigError(f"{word!r} follows no flag; to serve several models, list them in a file")
    return keys
