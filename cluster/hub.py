"""Finds a model's files, on this machine or on the Hugging Face Hub. It fetches only settings, tokenizers and weights.

Weights are read as safetensors or GGUF. `hub_client.py` does the talking to the hub.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from glob import escape
from pathlib import Path

from cluster.hub_adapters import AdapterSource as AdapterSource
from cluster.hub_adapters import resolve_adapter as resolve_adapter
from cluster.hub_client import Listing, Snapshot, from_listing, is_meant_as_path, split_tag
from cluster.model_source import ModelSource as ModelSource
from cluster.model_source import TokenizerSource
from workers.model import folder, sentence_transformers
from workers.model.description import ModelDescription, ModelError
from workers.model.drafters import describe_assistant
from workers.model.gguf import description as gguf_description
from workers.model.gguf.checkpoint import gguf_names_in, is_gguf_file, missing_split
from workers.model.gguf.names import choose_model, models_among, split_names
from workers.model.gguf.settings import chat_template
from workers.model.gguf.vocabulary import check_tokenizer
from workers.model.json_files import read_json
from workers.model.pooling import ModelTask
from workers.model.tasks import AUTO
from workers.model.tokenizer_files import (
    SETTINGS_FILES,
    check_pairs,
    check_vocabulary,
    has_chat_template,
    present_vocabulary_files,
    vocabulary_files,
)

_TEXT_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *SETTINGS_FILES,
    sentence_transformers.MODULES,
    sentence_transformers.MODEL_SETTINGS,
    *sentence_transformers.TRANSFORMER_SETTINGS,
)
_FAMILIES_WITH_BUILT_IN_TEMPLATE = {"deepseek_v4"}
"""The families that come without a chat template, and for which Muntin has one."""


@dataclass(frozen=True)
class _Purpose:
    """What a checkpoint is wanted for."""

    task: str = AUTO
    needs_vocabulary: bool = False  # its own tokenizer is to split text
    is_draft_model: bool = False
    assists: ModelDescription | None = None  # the target, if the checkpoint is to be its Gemma 4 assistant


def resolve(location: str, revision: str, tokenizer: str | None = None, task: str = AUTO) -> ModelSource:
    """Pin a model to a commit and describe it, without fetching its weights. `tokenizer` replaces the model's own."""
    source = _find(location, revision, _Purpose(task, needs_vocabulary=tokenizer is None))
    if tokenizer is not None:
        found = _resolve_tokenizer(tokenizer)
        source = replace(source, tokenizer=found, has_chat_template=_has_chat_template(found.path))
    if source.description.task is ModelTask.RERANK and not source.description.layers[0].is_post_norm:
        config = read_json(source.path, folder.config_file(source.path))
        check_pairs(source.tokenizer_path or source.path, padding_token=config.get("pad_token_id"))
    return source


def resolve_drafter(location: str, revision: str, assists: ModelDescription | None = None) -> ModelSource:
    """Do as `resolve` does for a draft model, or for the Gemma 4 assistant of the model `assists`."""
    return _find(location, revision, _Purpose(is_draft_model=assists is None, assists=assists))


def _find(location: str, revision: str, purpose: _Purpose) -> ModelSource:
    base, tag = split_tag(location)
    if os.path.isdir(base) or is_gguf_file(Path(base)):
        return _local_source(Path(base), tag, purpose)
    if is_meant_as_path(base):
        raise ModelError(
            f"{base} is not a folder or a GGUF file; give one, or a hub id. A folder holds config.json and "
            "safetensors files, or GGUF files"
        )
    snapshot = Snapshot.without_download(base, revision) if tag else Snapshot.at(base, revision)
    return from_listing(snapshot, partial(_hub_source, snapshot, tag=tag, purpose=purpose))


def _local_source(path: Path, tag: str | None, purpose: _Purpose) -> ModelSource:
    if tag and not path.is_dir():
        raise ModelError(f"{path} is one GGUF file, so the tag {tag} has nothing to choose from")
    file = path / choose_model(gguf_names_in(path), tag, where=str(path)) if tag else folder.gguf_file(path)
    path = file or path
    description = describe_assistant(path, purpose.assists) if purpose.assists else folder.describe(path, purpose.task)
    if purpose.needs_vocabulary:
        check_vocabulary(path)
    return ModelSource(
        # A link to a file is kept, since in the hub's cache only the links have the names of the splits.
        location=str(file.parent.resolve() / file.name if file else path.resolve()),
        commit=None,
        description=description,
        has_chat_template=_has_chat_template(path),
    )


def _hub_source(snapshot: Snapshot, files: Listing, tag: str | None, purpose: _Purpose) -> ModelSource:
    """Describe the model among a repository's `files`. Without a tag, safetensors weights come before GGUF."""
    is_gguf = tag or (models_among(files) and not folder.has_safetensors(snapshot.path, files.__contains__))
    source = _gguf_source(snapshot, files, tag, purpose) if is_gguf else _safetensors_source(snapshot, files, purpose)
    blobs = tuple(blob for name in source.weight_files if (blob := files[name] or snapshot.look_up(name)))
    return replace(source, weight_blobs=blobs) if len(blobs) == len(source.weight_files) else source


def _gguf_source(snapshot: Snapshot, files: Listing, tag: str | None, purpose: _Purpose) -> ModelSource:
    """Choose a GGUF model's files, and describe it from their headers."""
    if purpose.assists:
        raise ModelError(f"method mtp needs an assistant with safetensors weights, and {snapshot.name} gives GGUF")
    names = split_names(choose_model(files, tag, where=snapshot.name))
    if missing := [name for name in names if name not in files]:
        raise missing_split(missing[0], where=snapshot.name)
    checkpoint = snapshot.read_gguf(names)
    description = gguf_description.describe(checkpoint, purpose.task)
    if purpose.needs_vocabulary:
        check_tokenizer(checkpoint.metadata)
    return ModelSource(
        location=snapshot.repo,
        commit=snapshot.commit,
        description=description,
        has_chat_template=bool(chat_template(checkpoint.metadata)),
        weight_files=tuple(names),
        gguf_header_bytes=checkpoint.metadata.length,
    )


def _safetensors_source(snapshot: Snapshot, files: Listing, purpose: _Purpose) -> ModelSource:
    """Choose the files to use among a repository's `files`, and download all but the weights."""
    where = snapshot.name
    folder.refuse_adapter(files.__contains__, where)
    snapshot.download(files.keys() & {sentence_transformers.MODULES})  # It says where the other files are.
    if folder.config_file(snapshot.path) not in files:
        raise ModelError(f"{where} has no config.json, and no GGUF model")
    modules = sentence_transformers.read_modules(snapshot.path)
    text_files = _settings_among(files, subfolders=[module.path for module in modules])
    snapshot.download(text_files)
    if purpose.assists:
        description = describe_assistant(snapshot.path, purpose.assists)
    else:
        description = folder.describe_config(snapshot.path, purpose.task, files.__contains__)
    in_folder = sentence_transformers.transformer_module(snapshot.path).file
    if purpose.needs_vocabulary:
        text_files += map(in_folder, vocabulary_files(lambda name: in_folder(name) in files, where))
    elif purpose.is_draft_model:  # Its tokens are compared with the target's.
        text_files += map(in_folder, present_vocabulary_files(lambda name: in_folder(name) in files))
    entry = folder.weights_entry(snapshot.path, files.__contains__)
    if entry.endswith(".json"):  # It is the index of a sharded checkpoint.
        text_files.append(entry)
    path = snapshot.download(text_files)
    weight_files = folder.files_of_entry(path, entry)
    if description.pooler:
        weight_files += filter(files.__contains__, sentence_transformers.dense_weight_files(path))
    if missing := [name for name in weight_files if name not in files]:
        raise ModelError(f"{where} has no {missing[0]}. Only safetensors weights are read, or GGUF")
    return ModelSource(
        location=snapshot.repo,
        commit=snapshot.commit,
        description=description,
        has_chat_template=_has_chat_template(path),
        text_files=tuple(text_files),
        weight_files=tuple(weight_files),
    )


def _resolve_tokenizer(location: str) -> TokenizerSource:
    """Find the tokenizer that the key `tokenizer` names, and download its files."""

    def download(files: Listing) -> TokenizerSource:
        names = _settings_among(files) + vocabulary_files(files.__contains__, where=snapshot.name)
        snapshot.download(names)
        return TokenizerSource(location=snapshot.repo, commit=snapshot.commit, files=tuple(names))

    try:
        if os.path.isdir(location):
            check_vocabulary(Path(location))
            return TokenizerSource(location=str(Path(location).resolve()), commit=None)
        if is_meant_as_path(location):
            raise ModelError(f"{location} is not a folder; give a hub id, or a folder with tokenizer.json")
        snapshot = Snapshot.at(location, "main")
        return from_listing(snapshot, download)
    except ModelError as error:
        raise type(error)(f"tokenizer: {error}") from error


def _settings_among(files: Listing, subfolders: Iterable[str] = ()) -> list[str]:
    patterns = [Path(escape(path), name).as_posix() for path in {"", *subfolders} for name in _TEXT_FILE_PATTERNS]
    return [name for name in sorted(files) if any(fnmatch(name, pattern) for pattern in patterns)]


def _has_chat_template(path: Path) -> bool:
    family = read_json(path, "config.json").get("model_type")
    return has_chat_template(path) or family in _FAMILIES_WITH_BUILT_IN_TEMPLATE
