"""Finds a model's files, on this machine or on the Hugging Face Hub. It fetches only settings, tokenizers and weights.

Weights are read as safetensors or GGUF. `hub_client.py` does the talking to the hub.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from glob import escape
from pathlib import Path

from cluster.hub_adapters import AdapterSource as AdapterSource
from cluster.hub_adapters import resolve_adapter as resolve_adapter
from cluster.hub_client import Blob, Listing, Snapshot, from_listing, is_meant_as_path, split_tag
from workers.model import folder, sentence_transformers
from workers.model.description import ModelDescription, ModelError
from workers.model.gguf import description as gguf_description
from workers.model.gguf.checkpoint import gguf_names_in, is_gguf_file, missing_split
from workers.model.gguf.names import choose_model, models_among, split_names
from workers.model.gguf.settings import chat_template
from workers.model.gguf.vocabulary import check_tokenizer
from workers.model.json_files import read_json
from workers.model.pooling import ModelTask
from workers.model.tasks import AUTO
from workers.model.tensor_matching import match_tensors, with_stored_formats
from workers.model.tokenizer_files import (
    SETTINGS_FILES,
    check_pairs,
    check_vocabulary,
    has_chat_template,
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
class TokenizerSource:
    """One fixed version of the tokenizer that a model's `tokenizer` key names."""

    location: str
    commit: str | None  # None for a folder
    files: tuple[str, ...] = ()  # to download; none for a folder

    @property
    def path(self) -> Path:
        return Snapshot(self.location, self.commit).path if self.commit else Path(self.location)

    def fetch(self) -> None:
        if self.commit:
            Snapshot(self.location, self.commit).download(self.files)


@dataclass(frozen=True)
class ModelSource:
    """One fixed version of a model. Each node fetches the files that it needs.

    The methods may wait on the hub without end, so callers run them through `hub_client.unless_stalled`.
    """

    location: str
    commit: str | None  # None for a folder
    description: ModelDescription
    has_chat_template: bool = False
    text_files: tuple[str, ...] = ()  # the settings and tokenizer files to download; none for a folder
    weight_files: tuple[str, ...] = ()  # the safetensors or GGUF files to download; none for a folder
    weight_blobs: tuple[Blob, ...] = field(default=(), compare=False)  # for each of `weight_files`, if the hub told
    gguf_header_bytes: int = 0  # of the first of `weight_files`, if those are GGUF
    tokenizer: TokenizerSource | None = None  # if it is not the model's own
    drafter: "ModelSource | None" = None  # the second checkpoint that `speculative_config` names

    @property
    def path(self) -> Path:
        """Where this node has the model's folder or its first GGUF file, once that is fetched."""
        if not self.commit:
            return Path(self.location)
        path = Snapshot(self.location, self.commit).path
        return path / self.weight_files[0] if self.gguf_header_bytes else path

    @property
    def tokenizer_path(self) -> Path | None:
        """Where this node has the tokenizer that the `tokenizer` key names, or None if the model's own applies."""
        return self.tokenizer.path if self.tokenizer else None

    @property
    def drafter_description(self) -> ModelDescription | None:
        return self.drafter.description if self.drafter else None

    @property
    def local_paths(self) -> list[Path]:
        """The model's and the tokenizer's paths, where no commit fixes what they hold."""
        return [each.path for each in (self, self.tokenizer) if each and not each.commit]

    def local_version(self) -> tuple[object, ...]:
        """Return a value that changes when any file at `local_paths` is replaced or written to."""
        versions = []
        for path in self.local_paths:
            for file in _files_at(path):
                with suppress(OSError):
                    status = file.stat()
                    versions.append((file.name, status.st_ino, status.st_ctime_ns))
        return tuple(versions)

    def download_progress(self) -> tuple[int, int] | None:
        """Return how many bytes of the weights this node has, and how many there are. None for local files."""
        if not (self.commit and self.weight_blobs):
            return None
        snapshot = Snapshot(self.location, self.commit)
        here = sum(map(snapshot.bytes_here, self.weight_files, self.weight_blobs))
        return here, sum(blob.size for blob in self.weight_blobs)

    def fetch_text_files(self) -> Path:
        """Fetch the settings and the tokenizer, and return the model's folder or a file with its GGUF header."""
        self._download(self.text_files)
        if self.commit and self.gguf_header_bytes:
            return Snapshot(self.location, self.commit).download_start(self.weight_files[0], self.gguf_header_bytes)
        return self.path

    def fetch_weights(self) -> Path:
        """Fetch and check all files as `fetch` does, and return `path`."""
        return self.fetch().path

    def fetch(self) -> "ModelSource":
        """Fetch all files, and check that every tensor is there, whole and of the right shape.

        Return the source with its final description: only the weights can tell that an LM head is not tied after all.
        """
        path = self._download(self.text_files + self.weight_files)
        description = folder.with_stored_weights(path, self.description)
        folder.locate_tensors(path, description)
        return replace(self, description=description, drafter=self.drafter and self.drafter.fetch())

    def check_weights(self) -> "ModelSource":
        """Check the tensors as `fetch` does, but read only the headers of weights that are not here yet."""
        if self.gguf_header_bytes:  # The description was made from the headers, and checked against them.
            return self
        if not self.commit or all((self.path / name).is_file() for name in self.weight_files):
            return self.fetch()
        tensors = Snapshot(self.location, self.commit).read_headers(self.weight_files)
        description = with_stored_formats(tensors, self.description)
        match_tensors(tensors, description, where=self.location)
        return replace(self, description=description)

    def _download(self, names: tuple[str, ...]) -> Path:
        """Download some of the model's files, and those of a tokenizer from elsewhere. Return `path`."""
        if self.tokenizer:
            self.tokenizer.fetch()
        if self.commit:
            Snapshot(self.location, self.commit).download(names)
        return self.path


def resolve(location: str, revision: str, tokenizer: str | None = None, task: str = AUTO) -> ModelSource:
    """Pin a model to a commit and describe it, without fetching its weights. `tokenizer` replaces the model's own."""
    base, tag = split_tag(location)
    needs_vocabulary = tokenizer is None
    if os.path.isdir(base) or is_gguf_file(Path(base)):
        source = _local_source(Path(base), tag, task, needs_vocabulary)
    elif is_meant_as_path(base):
        raise ModelError(
            f"{base} is not a folder or a GGUF file; give one, or a hub id. A folder holds config.json and "
            "safetensors files, or GGUF files"
        )
    else:
        snapshot = Snapshot.without_download(base, revision) if tag else Snapshot.at(base, revision)
        describe = partial(_hub_source, snapshot, tag=tag, task=task, needs_vocabulary=needs_vocabulary)
        source = from_listing(snapshot, describe)
    if tokenizer is not None:
        found = _resolve_tokenizer(tokenizer)
        source = replace(source, tokenizer=found, has_chat_template=_has_chat_template(found.path))
    if source.description.task is ModelTask.RERANK and not source.description.layers[0].is_post_norm:
        config = read_json(source.path, folder.config_file(source.path))
        check_pairs(source.tokenizer_path or source.path, padding_token=config.get("pad_token_id"))
    return source


def _files_at(path: Path) -> list[Path]:
    """List the path itself, or a folder's files and those of the modules that sentence-transformers keeps in it."""
    if not path.is_dir():
        return [path]
    subfolders = {""}
    with suppress(ModelError):  # A file that cannot be read is left for the load to report.
        subfolders |= {module.path for module in sentence_transformers.read_modules(path)}
    return sorted(file for subfolder in subfolders for file in (path / subfolder).glob("*"))


def _local_source(path: Path, tag: str | None, task: str, needs_vocabulary: bool) -> ModelSource:
    if tag and not path.is_dir():
        raise ModelError(f"{path} is one GGUF file, so the tag {tag} has nothing to choose from")
    file = path / choose_model(gguf_names_in(path), tag, where=str(path)) if tag else folder.gguf_file(path)
    path = file or path
    description = folder.describe(path, task)
    if needs_vocabulary:
        check_vocabulary(path)
    return ModelSource(
        # A link to a file is kept, since in the hub's cache only the links have the names of the splits.
        location=str(file.parent.resolve() / file.name if file else path.resolve()),
        commit=None,
        description=description,
        has_chat_template=_has_chat_template(path),
    )


def _hub_source(snapshot: Snapshot, files: Listing, tag: str | None, task: str, needs_vocabulary: bool) -> ModelSource:
    """Describe the model among a repository's `files`. Without a tag, safetensors weights come before GGUF."""
    is_gguf = tag or (models_among(files) and not folder.has_safetensors(snapshot.path, files.__contains__))
    if is_gguf:
        source = _gguf_source(snapshot, files, tag, task, needs_vocabulary)
    else:
        source = _safetensors_source(snapshot, files, task, needs_vocabulary)
    blobs = tuple(blob for name in source.weight_files if (blob := files[name] or snapshot.look_up(name)))
    return replace(source, weight_blobs=blobs) if len(blobs) == len(source.weight_files) else source


def _gguf_source(snapshot: Snapshot, files: Listing, tag: str | None, task: str, needs_vocabulary: bool) -> ModelSource:
    """Choose a GGUF model's files, and describe it from their headers."""
    names = split_names(choose_model(files, tag, where=snapshot.name))
    if missing := [name for name in names if name not in files]:
        raise missing_split(missing[0], where=snapshot.name)
    checkpoint = snapshot.read_gguf(names)
    description = gguf_description.describe(checkpoint, task)
    if needs_vocabulary:
        check_tokenizer(checkpoint.metadata)
    return ModelSource(
        location=snapshot.repo,
        commit=snapshot.commit,
        description=description,
        has_chat_template=bool(chat_template(checkpoint.metadata)),
        weight_files=tuple(names),
        gguf_header_bytes=checkpoint.metadata.length,
    )


def _safetensors_source(snapshot: Snapshot, files: Listing, task: str, needs_vocabulary: bool) -> ModelSource:
    """Choose the files to use among a repository's `files`, and download all but the weights."""
    where = snapshot.name
    folder.refuse_adapter(files.__contains__, where)
    snapshot.download(files.keys() & {sentence_transformers.MODULES})  # It says where the other files are.
    if folder.config_file(snapshot.path) not in files:
        raise ModelError(f"{where} has no config.json, and no GGUF model")
    modules = sentence_transformers.read_modules(snapshot.path)
    text_files = _settings_among(files, subfolders=[module.path for module in modules])
    description = folder.describe_config(snapshot.download(text_files), task, files.__contains__)
    if needs_vocabulary:
        in_folder = sentence_transformers.transformer_module(snapshot.path).file
        text_files += map(in_folder, vocabulary_files(lambda name: in_folder(name) in files, where))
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
