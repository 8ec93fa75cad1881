"""Reads a config file and checks it, before any Ray is started: a Ray Serve config, or only Muntin's own keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from cluster.config import ClusterConfig, ConfigError, parse, parse_as, unknown_key
from cluster.config_section import Count, Text
from cluster.yaml_files import UniqueKeyLoader

IMPORT_PATHS = ("cluster.app:build", "cluster.app.build")
DEFAULT_ADDRESS: dict[str, Any] = {"host": "127.0.0.1", "port": 8000}


class ShortForm(ClusterConfig):
    """A file that has the `args` at its top, and the address beside them."""

    host: Text = Field(DEFAULT_ADDRESS["host"], description="a host name or an IP address, such as 0.0.0.0")
    port: Count = Field(DEFAULT_ADDRESS["port"], le=65535, description="a whole number from 1 to 65535")


@dataclass(frozen=True)
class ServeFile:
    """A checked Serve config. `application` and `http` are parts of `document`, so changing them changes it."""

    document: dict[str, Any]
    application: dict[str, Any]
    http: dict[str, Any]
    config: ClusterConfig

    @property
    def serve_keys(self) -> dict[str, Any]:
        """All that the file tells Serve and not Muntin. The launcher chooses `proxy_location` itself."""
        own = {key: value for key, value in self.application.items() if key not in ("args", "name", "import_path")}
        others = [application for application in self.document["applications"] if application is not self.application]
        return self.document | {"applications": [own, *others], "proxy_location": None}

    @property
    def url(self) -> str:
        """The address at which the server's own machine reaches the gateway."""
        scheme = "https" if self.http.get("ssl_certfile") else "http"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.http["host"], self.http["host"] or "127.0.0.1")
        if ":" in host:
            host = f"[{host}]"
        prefix = (self.application.get("route_prefix") or "").rstrip("/")
        return f"{scheme}://{host}:{self.http['port']}{prefix}"


def read(path: Path) -> ServeFile:
    """Read and check a config file of either form, or raise `ConfigError`."""
    try:
        with path.open("rb") as file:  # as bytes, so that YAML reads the encoding from a byte-order mark
            document = yaml.load(file, UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    except (LookupError, AttributeError, RecursionError):
        raise ConfigError(f"{path} is nested too deeply, or has a value that does not fit its YAML tag") from None
    return check(document, origin=str(path))


def check(document: Any, origin: str) -> ServeFile:
    """Check a parsed config, and fill in its default host and port. `origin` names it in messages."""
    if isinstance(document, dict) and "models" in document and "applications" not in document:
        return _from_short_form(document, origin)
    listed = document.get("applications") if isinstance(document, dict) else None
    applications = listed if isinstance(listed, list) else []
    ours = [app for app in applications if isinstance(app, dict) and app.get("import_path") in IMPORT_PATHS]
    if len(ours) != 1:
        raise ConfigError(
            f"{origin} must have `models` at its top, or must list, under `applications`, one with "
            f"`import_path: {IMPORT_PATHS[0]}`"
        )
    (application,) = ours
    http = document.get("http_options") or {}
    if not isinstance(http, dict):
        raise ConfigError(f"http_options is {http!r}; it must be keys and values, such as `port: 8000`")
    http = DEFAULT_ADDRESS | http
    document["http_options"] = http
    config = parse(application.get("args") or {})
    _check_serve_keys(document, application)
    return ServeFile(document=document, application=application, http=http, config=config)


def _from_short_form(keys: dict[str, Any], origin: str) -> ServeFile:
    """Wrap Muntin's own keys in a Serve config. There is then nothing of Serve's to check, so Ray is not imported."""
    checked = parse_as(ShortForm, keys, where=origin)
    http = {"host": checked.host, "port": checked.port}
    args = {key: value for key, value in keys.items() if key not in http}
    application = {"name": "muntin", "import_path": IMPORT_PATHS[0], "args": args}
    document = {"http_options": http, "applications": [application]}
    return ServeFile(document=document, application=application, http=http, config=parse(args))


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
    except (AttributeError, TypeError) as error:  # Some of Serve's validators take the type of a value for granted.
        raise ConfigError(f"a value under `deployments` or `runtime_env` has the wrong type: {error}") from None
