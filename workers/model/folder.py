"""Reads a checkpoint's folder: its JSON files, and which file holds each tensor. Needs no torch.

A GGUF file holds all that a folder does, so it may stand wherever a model's folder is asked for.
"""

from collections.abc import Callable
from pathlib import Path

from workers.model import families
from workers.model.description import ModelDescription, ModelError
from workers.model.gguf import description as gguf_description
from workers.model.gguf.checkpoint import gguf_names_in, is_gguf_file, open_checkpoint, split_files
from workers.model.gguf.names import choose_model, is_gguf_name, models_among
from workers.model.json_files import read_json
from workers.model.peft_config import ADAPTER_CONFIG
from workers.model.sentence_transformers import dense_weight_files, transformer_module
from workers.model.tasks import AUTO, with_task
from workers.model.tensor_files import StoredTensor, read_header
from workers.model.tensor_matching import as_stored, distinct_head, match_tensors

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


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
    return exists(config_file(folder)) and exists(weights_entry(folder, exists))


def config_file(folder: Path) -> str:
    """Name the model's `config.json`. The first releases of sentence-transformers kept it in a subfolder."""
    return transformer_module(folder).file("config.json")


def describe(folder: Path, task: str = AUTO) -> ModelDescription:
    """Describe the model in `folder` for a task. Its weights, if they are there, decide whether the head is tied."""
    if file := gguf_file(folder):
        return gguf_description.describe(open_checkpoint(file), task)
    model = describe_config(folder, task)
    return with_stored_weights(folder, model) if has_weights(folder) else model


def describe_config(folder: Path, task: str = AUTO, exists: Callable[[str], bool] | None = None) -> ModelDescription:
    """Describe the model from its settings alone. `exists` tells of its files, if not all of them are here yet."""
    exists = exists or (lambda name: (folder / name).is_file())
    refuse_adapter(exists, where=str(folder))
    config = read_json(folder, config_file(folder), required=True)
    return with_task(families.describe(config), folder, config, task, exists)


def refuse_adapter(exists: Callable[[str], bool], where: str) -> None:
    """Raise if the files are those of a PEFT adapter, without a whole model beside them."""
    has_model = exists("config.json") and (exists(WEIGHTS) or exists(WEIGHTS_INDEX))
    if exists(ADAPTER_CONFIG) and not has_model:
        raise ModelError(
            f"{where} is an adapter, not a model. Give its base model as `model`, and list it under that model's "
            "`adapters`"
        )


def with_stored_weights(folder: Path, model: ModelDescription) -> ModelDescription:
    """Correct a description by what only the weights' headers tell."""
    if gguf_file(folder):
        return describe(folder, model.task)
    return as_stored(_read_headers(folder), model)


def weights_entry(folder: Path, exists: Callable[[str], bool]) -> str:
    """Name the file that holds the weights or lists their shards. As in transformers, one file beats an index."""
    in_folder = transformer_module(folder).file
    if named := read_json(folder, config_file(folder)).get("transformers_weights"):
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise ModelError(f"config.json: transformers_weights is {named!r}; only safetensors weights are read")
        return in_folder(_within_folder(named, listed_in="config.json"))
    is_sharded = exists(in_folder(WEIGHTS_INDEX)) and not exists(in_folder(WEIGHTS))
    return in_folder(WEIGHTS_INDEX if is_sharded else WEIGHTS)


def files_of_entry(folder: Path, entry: str) -> list[str]:
    """Name the safetensors files that a `weights_entry` stands for."""
    if entry.endswith(".safetensors"):
        return [entry]
    files = read_json(folder, entry, required=True).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{folder / entry}: weight_map must give a file's name for each tensor")
    in_folder = transformer_module(folder).file
    return [in_folder(_within_folder(name, listed_in=entry)) for name in sorted(set(files.values()))]


def weight_files(folder: Path) -> list[str]:
    """Name the safetensors files of the checkpoint in `folder`, with those of any dense layers after its pooling."""

    def exists(name: str) -> bool:
        return (folder / name).is_file()

    return [*files_of_entry(folder, weights_entry(folder, exists)), *filter(exists, dense_weight_files(folder))]


def has_weights(folder: Path) -> bool:
    """Say whether all the checkpoint's safetensors files are in `folder` already."""
    return all((folder / name).is_file() for name in weight_files(folder))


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
    if not (model.head or model.pooler) and (head := distinct_head(tensors, model)):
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
