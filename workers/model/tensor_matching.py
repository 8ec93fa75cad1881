"""Finds the tensors that a description needs among those of safetensors headers, and checks them. Needs no torch."""

import re
from collections.abc import Iterable
from dataclasses import replace
from math import prod

from workers.model.description import ModelDescription, ModelError
from workers.model.tensor_files import StoredTensor, have_same_values
from workers.model.tensors import StoredAs, TensorSpec, scales_of

_PREFIX = re.compile(r"^((model|language_model|transformer)\.)+")
"""The start of a tensor's name, which depends on whether the model was saved bare, with an LM head or as multimodal."""

_LM_HEAD_NAMES = ("lm_head", "head")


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
    if model.fp8_block is None:
        return (1,)
    outputs, inputs = matrix.shape
    return -(-outputs // model.fp8_block[0]), -(-inputs // model.fp8_block[1])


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


def distinct_head(tensors: Iterable[StoredTensor], model: ModelDescription) -> str | None:
    """Name the stored head, unless there is none or it repeats the embedding."""
    stored = _by_name(tensors, model)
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


def as_stored(tensors: list[StoredTensor], model: ModelDescription) -> ModelDescription:
    """Correct a description by its weights. As in transformers, a head that differs from the embedding is untied."""
    head = None if model.head else distinct_head(tensors, model)
    return replace(model, head=replace(model.embedding, name=head)) if head else model
