"""Describes a LoRA adapter as an engine takes it: a low-rank update for each of some linear layers. Needs no torch."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kvcache.dtype import DType
from workers.model.description import ModelDescription, find
from workers.model.sharding import Shard
from workers.model.tensors import Linear

MAX_ADAPTERS = 256
"""The most adapters of one model."""

ADAPTER_SLOTS = 2 * MAX_ADAPTERS
"""The most that an engine holds. A removed adapter keeps its slot until its last request has ended."""

TIED_HEAD = "lm_head"
"""The name under which an adapter updates an LM head that is tied to the embedding. The embedding stays as it is."""


@dataclass(frozen=True)
class LoRAUpdate:
    """Adds scale * B @ A to one of the base model's matrices."""

    target: str  # the `name` of one or more of `adaptable_layers`
    a: str  # the name of the tensor [rank, inputs] in the adapter's file
    b: str  # that of the tensor [outputs, rank]
    rank: int
    scale: float


@dataclass(frozen=True)
class AdapterSpec:
    """One fixed version of an adapter, checked against one base model."""

    file: Path  # safetensors
    digest: str  # the file's SHA-256, in hexadecimal. An engine refuses a file that has another.
    updates: tuple[LoRAUpdate, ...]

    @cached_property
    def key(self) -> str:
        """Names what the adapter computes, wherever its file is. Requests give it, and it enters the prefix key."""
        return hashlib.sha256(repr((self.digest, self.updates)).encode()).hexdigest()[:32]


def tied_head(model: ModelDescription) -> Linear:
    return replace(model.embedding, name=TIED_HEAD)


def adaptable_layers(model: ModelDescription) -> list[Linear]:
    """List the linear layers that an adapter may update. Slices of one stored matrix share its name."""
    layers = list(find(model.layers, Linear))
    if model.layer_embeddings:
        layers.append(model.layer_embeddings.projection)
    if not model.pooler:
        layers.append(model.head or tied_head(model))
    return layers


def adapter_bytes(updates: tuple[LoRAUpdate, ...], model: ModelDescription, shard: Shard, dtype: DType) -> int:
    """Return the memory that an adapter takes on one rank."""
    ranks = {update.target: update.rank for update in updates}
    layers = adaptable_layers(shard.part_of(model))
    return dtype.bytes * sum(ranks.get(layer.name, 0) * (len(layer.rows) + len(layer.columns)) for layer in layers)
