"""Reads a checkpoint's folder: its JSON files, and which file holds each tensor. Needs no torch.

A GGUF file holds all that a folder does, so it may stand wherever a model's folder is asked for.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workers.model import families
from workers.model.description import ModelDescription, ModelError
from workers.model.gguf import description as gguf_description
from workers.model.gguf.checkpoint import gguf_names_in, is_gguf_file, open_checkpoint, split_files
from workers.model.gguf.names import choose_model, is_gguf_name, models_among
from workers.model.tensor_files import StoredTensor, read_header
from workers.model.tensor_matching import as_stored, distinct_head, match_tensors

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def read_json(folder: Path, name: str, required: bool = False) -> dict[str, Any]:
    """Return the JSON object in one of the folder's files. A missing file counts as empty unless it is `required`."""
    try:
        values = json.loads((folder / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if required:
            raise ModelError(f"{folder} has no {name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{folder / name} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{folder / name} must hold a JSON object")
    return values


def gguf_file(folder: Path) -> Path | None:
    """Return the first file of the GGUF model that a path means, or None if it means none.

    A folder that has safetensors weights means those.
    """
    if is_gguf_file(folder) or (is_gguf_name(folder.name) and not folder.exists()):
        return split_files(folder)[0]
    if not folder.is_dir() or has_safetensors(folder, lambda name: (folder / name).is_file()):
        return None
    names = gguf_names_in(folder)
    return folder / choose_model(names, tag=None, where=str(folder)) if models_among(names) else None


def has_safetensors(folder: Path, exists: Callable[[str], bool]) -> bool:
    """Say whether there is a `config.json`, and the file that holds or lists its weights."""
    return exists("config.json") and exists(weights_entry(folder, exists))


def describe(folder: Path) -> ModelDescription:
    """Describe the model in `folder`. Its weights, if they are there, decide whether the head is tied."""
    if file := gguf_file(folder):
        return gguf_description.describe(open_checkpoint(file))
    model = describe_config(folder)
    if all((folder / name).is_file() for name in weight_files(folder)):
        return with_stored_weights(folder, model)
    return model


def describe_config(folder: Path) -> ModelDescription:
    """Describe the model from `config.json` alone."""
    return families.describe(read_json(folder, "config.json", required=True))


def with_stored_weights(folder: Path, model: ModelDescription) -> ModelDescription:
    """Correct a description by what only the weights' headers tell."""
    if gguf_file(folder):
        return describe(folder)
    return as_stored(_read_headers(folder), model)


def weights_entry(folder: Path, exists: Callable[[str], bool]) -> str:
    """Name the file that holds the weights or lists their shards. As in transformers, one file beats an index."""
    if named := read_json(folder, "config.json").get("transformers_weights"):
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise ModelError(f"config.json: transformers_weights is {named!r}; only safetensors weights are read")
        return _within_folder(named, listed_in="config.json")
    return WEIGHTS_INDEX if exists(WEIGHTS_INDEX) and not exists(WEIGHTS) else WEIGHTS


def files_of_entry(folder: Path, entry: str) -> list[str]:
    """Name the safetensors files that a `weights_entry` stands for."""
    if entry.endswith(".safetensors"):
        return [entry]
    files = read_json(folder, entry, required=True).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{folder / entry}: weight_map must give a file's name for each tensor")
    return [_within_folder(name, listed_in=entry) for name in sorted(set(files.values()))]


def weight_files(folder: Path) -> list[str]:
    """Name the safetensors files of the checkpoint in `folder`."""
    return files_of_entry(folder, weights_entry(folder, lambda name: (folder / name).is_file()))


def weight_paths(folder: Path) -> list[Path]:
    """Return the files that hold the checkpoint's weights, in either format."""
    file = gguf_file(folder)
    return split_files(file) if file else [folder / name for name in weight_files(folder)]


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """List all the checkpoint's tensors, in either format."""
    file = gguf_file(folder)
    return list(open_checkpoint(file).tensors.values()) if file else _read_headers(folder)


def locate_tensors(folder: Path, model: ModelDescription) -> dict[str, StoredTensor]:
    """Find and check every tensor that `model` needs, and check that it leaves out no stored head."""
    if file := gguf_file(folder):
        return gguf_description.locate_tensors(open_checkpoint(file), model)
    tensors = _read_headers(folder)
    found = match_tensors(tensors, model, where=str(folder))
    if model.head is None and (head := distinct_head(tensors, model)):
        raise ModelError(f"{head}.weight in {folder} differs from the embedding, but the description ties the two")
    return found


def _within_folder(name: str, listed_in: str) -> str:
    """Return `name`, or raise if it points outside the model's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{listed_in} names the file {name}, which lies outside the model's folder")
    return name


def _read_headers(folder: Path) -> list[StoredTensor]:
    tensors = []
    for name in weight_files(folder):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} has no {name}; only safetensors weights are read, or GGUF")
        tensors += read_header(folder / name)
    return tensors
