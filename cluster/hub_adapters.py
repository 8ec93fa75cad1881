"""Finds a LoRA adapter's files, on this machine or on the Hugging Face Hub, and checks them against a base model."""

import os
from dataclasses import dataclass
from pathlib import Path

from cluster.hub_client import Listing, Snapshot, from_listing, is_meant_as_path
from workers.model.description import ModelDescription, ModelError
from workers.model.json_files import read_json
from workers.model.lora import AdapterSpec, LoRAUpdate
from workers.model.peft import ADAPTER_WEIGHTS, check_adapter_files, read_adapter
from workers.model.peft_config import ADAPTER_CONFIG, PeftLoRAConfig
from workers.model.sentence_transformers import MODULES, read_modules


@dataclass(frozen=True)
class AdapterSource:
    """One fixed version of an adapter, checked against one base model. Each node fetches its weights."""

    location: str
    commit: str | None  # None for a folder
    digest: str  # as in `AdapterSpec`
    updates: tuple[LoRAUpdate, ...]

    @property
    def key(self) -> str:
        return self._spec().key

    def fetch(self) -> AdapterSpec:
        """Download the weights unless this node has them. It may wait on the hub without end."""
        if self.commit:
            Snapshot(self.location, self.commit).download([ADAPTER_WEIGHTS])
        return self._spec()

    def _spec(self) -> AdapterSpec:
        folder = Snapshot(self.location, self.commit).path if self.commit else Path(self.location)
        return AdapterSpec(file=folder / ADAPTER_WEIGHTS, digest=self.digest, updates=self.updates)


def resolve_adapter(location: str, revision: str, base: ModelDescription) -> AdapterSource:
    """Pin an adapter to a commit, download it and check it. Raise `ModelError` if it cannot be served on `base`."""
    if os.path.isdir(location):
        folder = Path(location).resolve()
        spec = read_adapter(folder, base)
        return AdapterSource(location=str(folder), commit=None, digest=spec.digest, updates=spec.updates)
    if is_meant_as_path(location):
        raise ModelError(
            f"{location} is not a folder; give a hub id, or the folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
        )
    snapshot = Snapshot.without_download(location, revision)

    def download(files: Listing) -> AdapterSpec:
        check_adapter_files(files.__contains__, where=snapshot.name)
        PeftLoRAConfig(read_json(snapshot.download([ADAPTER_CONFIG]), ADAPTER_CONFIG))  # This may spare the download.
        snapshot.download(files.keys() & {MODULES})  # An embedder's adapter may say how it pools.
        settings = files.keys() & {module.file("config.json") for module in read_modules(snapshot.path)}
        return read_adapter(snapshot.download([*settings, ADAPTER_WEIGHTS]), base)

    spec = from_listing(snapshot, download)
    return AdapterSource(location=snapshot.repo, commit=snapshot.commit, digest=spec.digest, updates=spec.updates)
