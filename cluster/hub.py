"""Finds a model's files, in a folder or on the Hugging Face Hub. It fetches only settings, tokenizers and weights.

Weights are read only as safetensors. `hub_client.py` does the talking to the hub.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from cluster.hub_client import Blob, Snapshot
from workers.model import folder
from workers.model.description import ModelDescription, ModelError
from workers.model.tensor_matching import match_tensors
from workers.model.tokenizer_files import SETTINGS_FILES, vocabulary_files

_TEXT_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *SETTINGS_FILES,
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
    weight_files: tuple[str, ...] = ()  # the safetensors files to download; none for a folder
    weight_blobs: tuple[Blob, ...] = field(default=(), compare=False)  # for each of `weight_files`, if the hub told
    tokenizer: TokenizerSource | None = None

    @property
    def path(self) -> Path:
        """Where this node has the files, once they are fetched."""
        return Snapshot(self.location, self.commit).path if self.commit else Path(self.location)

    @property
    def tokenizer_path(self) -> Path | None:
        """Where this node has the tokenizer that the `tokenizer` key names, or None if the model's own applies."""
        return self.tokenizer.path if self.tokenizer else None

    def download_progress(self) -> tuple[int, int] | None:
        """Return how many bytes of the weights this node has, and how many there are. None for local files."""
        if not (self.commit and self.weight_blobs):
            return None
        snapshot = Snapshot(self.location, self.commit)
        here = sum(map(snapshot.bytes_here, self.weight_files, self.weight_blobs))
        return here, sum(blob.size for blob in self.weight_blobs)

    def fetch_text_files(self) -> Path:
        """Fetch the settings and the tokenizer, and return their folder."""
        return self._download(self.text_files)

    def fetch_weights(self) -> Path:
        """Fetch and check all files as `fetch` does, and return their folder."""
        return self.fetch().path

    def fetch(self) -> "ModelSource":
        """Fetch all files, and check that every tensor is there, whole and of the right shape.

        Return the source with its final description: only the weights can tell that an LM head is not tied after all.
        """
        path = self._download(self.text_files + self.weight_files)
        description = folder.with_stored_weights(path, self.description)
        folder.locate_tensors(path, description)
        return replace(self, description=description)

    def check_weights(self) -> "ModelSource":
        """Check the tensors as `fetch` does, but read only the headers of weights that are not here yet."""
        if not self.commit or all((self.path / name).is_file() for name in self.weight_files):
            return self.fetch()
        tensors = Snapshot(self.location, self.commit).read_headers(self.weight_files)
        match_tensors(tensors, self.description, where=self.location)
        return self

    def _download(self, names: tuple[str, ...]) -> Path:
        return Snapshot(self.location, self.commit).download(names) if self.commit else self.path


def resolve(location: str, revision: str) -> ModelSource:
    """Pin a model to a commit and describe it, without fetching its weights."""
    path = Path(location)
    if os.path.isdir(path):
        description = folder.describe(path)
        vocabulary_files(lambda name: (path / name).is_file(), where=location)
        return ModelSource(
            location=str(path.resolve()),
            commit=None,
            description=description,
            has_chat_template=_has_chat_template(path),
        )
    if location.lower().endswith(".gguf") or _starts_as_gguf(path):
        raise ModelError(f"{location}: {folder.GGUF_ADVICE}")
    if os.path.isfile(path) or location.startswith(("/", ".")):
        raise ModelError(
            f"{location} is not a folder; give a hub id, or a folder with config.json and safetensors files"
        )
    snapshot = Snapshot.at(location, revision)
    description = folder.describe_config(snapshot.path)
    try:
        files = snapshot.list_files()
    except ModelError:
        # Weights are fetched last, so a cache that has them has all that is needed, and serves without the hub.
        with suppress(ModelError):
            return _source_from_listing(snapshot, description, snapshot.cached_files())
        raise
    return _source_from_listing(snapshot, description, files)


def _source_from_listing(snapshot: Snapshot, description: ModelDescription, files: set[str]) -> ModelSource:
    """Choose the files to use among a repository's `files`, and download all but the weights."""
    where = snapshot.name
    text_files = [name for name in sorted(files) if _is_text_file(name)]
    text_files += vocabulary_files(files.__contains__, where)
    entry = folder.weights_entry(snapshot.path, files.__contains__)
    if entry.endswith(".json"):  # It is the index of a sharded checkpoint.
        text_files.append(entry)
    path = snapshot.download(text_files)
    weight_files = folder.files_of_entry(path, entry)
    if missing := [name for name in weight_files if name not in files]:
        is_gguf = any(name.endswith(".gguf") for name in files)
        advice = folder.GGUF_ADVICE if is_gguf else "Only safetensors weights are read"
        raise ModelError(f"{where} has no {missing[0]}. {advice}")
    return ModelSource(
        location=snapshot.repo,
        commit=snapshot.commit,
        description=description,
        has_chat_template=_has_chat_template(path),
        text_files=tuple(text_files),
        weight_files=tuple(weight_files),
    )


def _is_text_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TEXT_FILE_PATTERNS)


def _starts_as_gguf(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _has_chat_template(path: Path) -> bool:
    settings = (folder.read_json(path, name) for name in ("tokenizer_config.json", "chat_template.json"))
    return (
        (path / "chat_template.jinja").is_file()
        or any(values.get("chat_template") for values in settings)
        or folder.read_json(path, "config.json").get("model_type") in _FAMILIES_WITH_BUILT_IN_TEMPLATE
    )
