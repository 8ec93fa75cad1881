"""Reads the tensors of a LoRA adapter's file."""

import hashlib

import safetensors.torch

from workers.layers.linear import LoRAFactors
from workers.model.description import ModelError
from workers.model.lora import AdapterSpec


def read_factors(adapter: AdapterSpec) -> dict[str, LoRAFactors]:
    """Return the adapter's updates by their targets.

    The bytes that are used are those that are checked, so the adapter's key never stands for two sets of weights.
    """
    contents = adapter.file.read_bytes()
    if hashlib.sha256(contents).hexdigest() != adapter.digest:
        raise ModelError(f"{adapter.file} has changed since it was checked")
    tensors = safetensors.torch.load(contents)
    for name in (name for update in adapter.updates for name in (update.a, update.b)):
        if not tensors[name].isfinite().all():
            raise ModelError(f"the tensor {name} in {adapter.file} holds NaN or infinity")
    return {
        update.target: LoRAFactors(a=tensors[update.a], b=tensors[update.b], scale=update.scale)
        for update in adapter.updates
    }
