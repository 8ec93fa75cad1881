"""Reads the JSON files of a checkpoint or an adapter."""

import json
from pathlib import Path
from typing import Any

from workers.model.description import ModelError


def read_json(folder: Path, name: str, required: bool = False) -> dict[str, Any]:
    """Return the JSON object in one of the folder's files. A missing file counts as empty unless it is `required`."""
    values = read_any_json(folder, name, required, default={})
    if not isinstance(values, dict):
        raise ModelError(f"{folder / name} must hold a JSON object")
    return values


def read_any_json(folder: Path, name: str, required: bool = False, default: Any = None) -> Any:
    """Return whatever JSON value one of the folder's files holds, or `default` for a missing one."""
    try:
        return json.loads((folder / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if required:
            raise ModelError(f"{folder} has no {name}") from None
        return default
    except (OSError, RecursionError, ValueError) as error:
        raise ModelError(f"{folder / name} cannot be read: {error}") from error
