"""Reads the keys of a GGUF checkpoint's own architecture."""

from typing import Any

from workers.model.description import ModelError
from workers.model.gguf.checkpoint import Checkpoint

ConfigValues = dict[str, Any]
"""Keys of a `config.json`."""


class Metadata:
    """The keys of a checkpoint's own architecture, without their prefix, and which tensors it has."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.architecture = checkpoint.metadata.get("general.architecture")
        self._prefix = f"{self.architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        return self._checkpoint.metadata.get(self._prefix + key, default)

    def for_all_layers(self, key: str, default: Any = None) -> Any:
        """Return one value, which some converters repeat for each layer. A list of different ones stays a list."""
        value = self[key] if default is None else self.get(key, default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ModelError(f"{self._prefix}{key} is missing")
        return value

    def renamed(self, **keys: str) -> ConfigValues:
        """Return those of the given keys that are there, each by the name of its keyword."""
        return {name: value for name, key in keys.items() if (value := self.get(key)) is not None}

    @property
    def layers(self) -> int:
        """The model's own layers. `block_count` also counts those for multi-token prediction, which come last."""
        layers: int = self["block_count"]
        if layers > len(self._checkpoint.tensors):
            raise ModelError(f"{self._prefix}block_count is {layers:,}, which is more than there are tensors")
        mtp_layers: int = self.get("nextn_predict_layers", 0)
        if mtp_layers and mtp_layers not in range(layers):
            raise ModelError(f"{self._prefix}nextn_predict_layers is {mtp_layers!r}, but block_count is {layers}")
        return layers - mtp_layers

    def by_layer(self, key: str) -> list[Any]:
        """Return a value for each layer, whether the file has one for each or one for all."""
        value = self[key]
        return value if isinstance(value, list) else [value] * self.layers

    def has_tensor(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    @property
    def vocabulary(self) -> int:
        if (embedding := self._checkpoint.tensors.get("token_embd.weight")) is None:
            raise ModelError("the tensor token_embd.weight is missing")
        return embedding.shape[0]
