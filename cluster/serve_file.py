"""Reads a Ray Serve config file and checks it, before any Ray is started."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from cluster.config import ClusterConfig, ConfigError, parse, unknown_key
from cluster.yaml_files import UniqueKeyLoader

IMPORT_PATHS = ("cluster.app:build", "cluster.app.build")


@dataclass(frozen=True)
class ServeFile:
    """A checked Serve config. `application` and `http` are parts of `document`, so changing them changes it."""

    document: dict[str, Any]
    application: dict[str, Any]
    http: dict[str, Any]
    config: ClusterConfig


def read(path: Path) -> ServeFile:
    """Read and check a Serve config file, or raise `ConfigError`."""
    try:
        with path.open("rb") as file:  # as bytes, so that YAML reads the encoding from a byte-order mark
            document = yaml.load(file, UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    return check(document, origin=str(path))


def check(document: Any, origin: str) -> ServeFile:
    """Check a parsed Serve config, and fill in its default host and port. `origin` names it in messages."""
    listed = document.get("applications") if isinstance(document, dict) else None
    applications = listed if isinstance(listed, list) else []
    ours = [app for app in applications if isinstance(app, dict) and app.get("import_path") in IMPORT_PATHS]
    if len(ours) != 1:
        raise ConfigError(f"{origin} must list, under `applications`, one with `import_path: {IMPORT_PATHS[0]}`")
    (application,) = ours
    http = document.get("http_options") or {}
    if not isinstance(http, dict):
        raise ConfigError(f"http_options is {http!r}; it must be keys and values, such as `port: 8000`")
    http = {"host": "127.0.0.1", "port": 8000} | http
    document["http_options"] = http
    config = parse(application.get("args") or {})
    _check_serve_keys(document, application)
    return ServeFile(document=document, application=application, http=http, config=config)


def _check_serve_keys(document: dict[str, Any], application: dict[str, Any]) -> None:
    """Check the keys that are Serve's own. Serve would silently ignore one that it does not know."""
    from ray.serve import schema

    sections: list[tuple[str, dict[str, Any], type[BaseModel]]] = [
        ("top level", document, schema.ServeDeploySchema),
        ("http_options", document["http_options"], schema.HTTPOptionsSchema),
        ("the application", application, schema.ServeApplicationSchema),
    ]
    for where, values, section in sections:
        for key in values.keys() - section.model_fields.keys():
            if key in ClusterConfig.model_fields:
                raise ConfigError(f"{where}: {key} belongs under `args`; indent it further")
            raise ConfigError(unknown_key(where, str(key), section))
    try:
        schema.ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        lines = [f"{'.'.join(map(str, details['loc']))}: {details['msg']}" for details in error.errors()]
        raise ConfigError("\n".join(lines)) from None
