"""Reads a checkpoint's folder: its JSON files, and which file holds each tensor. Needs no torch."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from workers.model import families
from workers.model.description import ModelDescription, ModelError
from workers.model.tensor_files import StoredTensor, have_same_values, read_header
from workers.model.tensors import StoredAs, TensorSpec, scales_of

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GGUF_ADVICE = (
    "GGUF is not read. Give the hub id or folder of the model that it was made from, which has config.json and "
    "safetensors files; its model card names it"
)
_PREFIX = re.compile(r"^((model|language_model|transformer)\.)+")
"""The start of a tensor's name, which depends on whether the model was saved bare, with an LM head or as multimodal."""

_LM_HEAD_NAMES = ("lm_head", "head")


def read_json(folder: Path, name: str, required: bool = False) -> dict[str, Any]:
    """Return the JSON object in one of the folder's files. A missing file counts as empty unless it is `required`."""
    try:
        values = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        if required:
            raise ModelError(f"{folder} has no {name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{folder / name} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{folder / name} must hold a JSON object")
    return values


def describe(folder: Path) -> ModelDescription:
    """Describe the model in `folder`. Its weights, if they are there, decide whether the head is tied."""
    model = describe_config(folder)
    if model.head is None and all((folder / name).is_file() for name in weight_files(folder)):
        return with_stored_head(folder, model)
    return model


def describe_config(folder: Path) -> ModelDescription:
    """Describe the model from `config.json` alone."""
    _refuse_gguf(folder, instead_of="config.json")
    return families.describe(read_json(folder, "config.json", required=True))


def with_stored_head(folder: Path, model: ModelDescription) -> ModelDescription:
    """Untie the head if the weights hold one that differs from the embedding, as transformers does."""
    if model.head:
        return model
    head = _distinct_head(_by_name(_read_headers(folder), model), model)
    return replace(model, head=replace(model.embedding, name=head)) if head else model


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


def locate_tensors(folder: Path, model: ModelDescription) -> dict[str, StoredTensor]:
    """Find and check every tensor that `model` needs, and check that it leaves out no stored head."""
    tensors = _read_headers(folder)
    found = match_tensors(tensors, model, where=str(folder))
    if model.head is None and (head := _distinct_head(_by_name(tensors, model), model)):
        raise ModelError(f"{head}.weight in {folder} differs from the embedding, but the description ties the two")
    return found


def match_tensors(tensors: Iterable[StoredTensor], model: ModelDescription, where: str) -> dict[str, StoredTensor]:
    """Find every tensor that `model` needs among those of the files' headers, and check its type and shape."""
    stored = _by_name(tensors, model)

    def look_up(name: str) -> StoredTensor:
        if (tensor := stored.get(_PREFIX.sub("", name))) is None:
            raise ModelError(f"the weights in {where} lack the tensor {name}")
        return tensor

    found = {}
    for wanted in model.tensors():
        tensor = _checked(look_up(wanted.name), wanted)
        found[wanted.name] = tensor
        if wanted.stored_as is StoredAs.MATRIX and tensor.dtype in StoredAs.FP8.value:
            scales_name = scales_of(wanted.name)
            scales = look_up(scales_name)
            shape = _expected_scales_shape(scales, wanted, model)
            found[scales_name] = _checked(scales, TensorSpec(scales_name, shape, StoredAs.SCALES))
    return found


def _expected_scales_shape(scales: StoredTensor, matrix: TensorSpec, model: ModelDescription) -> tuple[int, ...]:
    """Return the shape that an FP8 matrix's scales must have: one for the whole tensor, or one for each block."""
    if prod(scales.shape) == 1:
        return scales.shape
    if model.fp8 is None:
        return (1,)
    outputs, inputs = matrix.shape
    return model.fp8.scales_shape(outputs, inputs)


def _by_name(tensors: Iterable[StoredTensor], model: ModelDescription) -> dict[str, StoredTensor]:
    """Key the tensors by the description's spelling of their names, without prefix."""
    renames = (*model.renames, (r"\.weight_scale$", scales_of(".weight")))
    stored = {}
    for tensor in tensors:
        name = _PREFIX.sub("", tensor.name)
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        stored[name] = tensor
    embedding = _embedding_name(model)
    if model.head is None and f"{embedding}.weight" not in stored and (head := _head_name(stored)):
        # Of a tied pair, either may be the one that was saved.
        stored |= {name.replace(head, embedding, 1): stored[name] for name in stored if name.startswith(f"{head}.")}
    return stored


def _distinct_head(stored: dict[str, StoredTensor], model: ModelDescription) -> str | None:
    """Name the stored head, unless there is none or it repeats the embedding."""
    if (name := _head_name(stored)) is None:
        return None
    head = stored[f"{name}.weight"]
    embedding = stored[f"{_embedding_name(model)}.weight"]
    return None if head is embedding or have_same_values(head, embedding) else name


def _head_name(stored: dict[str, StoredTensor]) -> str | None:
    return next((name for name in _LM_HEAD_NAMES if f"{name}.weight" in stored), None)


def _embedding_name(model: ModelDescription) -> str:
    return _PREFIX.sub("", model.embedding.name)


def _checked(tensor: StoredTensor, wanted: TensorSpec) -> StoredTensor:
    """Return `tensor`, or raise if its type or shape is not the wanted one."""
    if tensor.dtype not in wanted.stored_as.value:
        raise ModelError(
            f"the tensor {tensor.name} is {tensor.dtype}; supported are {', '.join(wanted.stored_as.value)}"
        )
    if tensor.shape != wanted.shape:
        raise ModelError(
            f"the tensor {tensor.name} has shape {list(tensor.shape)}, but config.json implies {list(wanted.shape)}"
        )
    return tensor


def _within_folder(name: str, listed_in: str) -> str:
    """Return `name`, or raise if it points outside the model's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{listed_in} names the file {name}, which lies outside the model's folder")
    return name


def _refuse_gguf(folder: Path, instead_of: str) -> None:
    if not (folder / instead_of).exists() and (file := next(folder.glob("*.gguf"), None)):
        raise ModelError(f"{folder} holds {file.name}, and no {instead_of}. {GGUF_ADVICE}")


def _read_headers(folder: Path) -> list[StoredTensor]:
    tensors = []
    for name in weight_files(folder):
        _refuse_gguf(folder, instead_of=name)
        if not (folder / name).is_file():
            raise ModelError(f"{folder} has no {name}; only safetensors weights are read")
        tensors += read_header(folder / name)
    return tensors
