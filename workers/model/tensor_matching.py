"""Finds the tensors that a description needs among those of safetensors headers, and checks them. Needs no torch."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from workers.model.description import ModelDescription, ModelError, find, map_pieces
from workers.model.file_layouts import NAME_PREFIX, LayoutKind, Scheme, StoredAs, TensorSpec, fp8_scheme
from workers.model.quantisation import WHOLE_ROW, ScaleType
from workers.model.tensor_files import StoredTensor, have_same_values
from workers.model.tensors import AnyMatrix, ExpertMatrices, Linear, Table, scheme_of, with_scheme

_LM_HEAD_NAMES = ("lm_head", "head")
_MATRIX_SUFFIXES = ("weight", "qweight", "weight_packed")
_SCALE_TYPES = {"F16": ScaleType.FLOAT16, "BF16": ScaleType.BFLOAT16, "F32": ScaleType.FLOAT32}

_Stored = dict[str, StoredTensor]
"""A checkpoint's tensors, by the `_key` of their names."""


def match_tensors(tensors: Iterable[StoredTensor], model: ModelDescription, where: str) -> dict[str, StoredTensor]:
    """Find every tensor that `model` needs among those of the files' headers, and check its type and shape.

    A matrix may be stored in another way than `config.json` implied, if `as_stored` can tell how.
    """
    stored = _by_name(tensors, model)
    wanted = _with_stored_schemes(stored, model).tensors()
    return {spec.name: _checked(stored.get(_key(spec.name)), spec, where) for spec in wanted}


def check_described(found: Mapping[str, StoredTensor], model: ModelDescription, where: str) -> None:
    """Check that what `match_tensors` found is stored just as `model` says, as it is once `as_stored` has been used."""
    wanted = model.tensors()
    for spec in wanted:
        _checked(found.get(spec.name), spec, where)
    if extra := found.keys() - {spec.name for spec in wanted}:
        raise ModelError(f"the weights in {where} have the tensor {min(extra)}, which their description lacks")


def as_stored(tensors: list[StoredTensor], model: ModelDescription) -> ModelDescription:
    """Correct a description by its weights. As in transformers, a head that differs from the embedding is untied."""
    if head := None if model.head or model.pooler else distinct_head(tensors, model):
        model = replace(model, head=replace(model.embedding, name=head))
    return with_stored_formats(tensors, model)


def with_stored_formats(tensors: Iterable[StoredTensor], model: ModelDescription) -> ModelDescription:
    """Give each matrix the format that the headers show. The files themselves need not be here."""
    return _with_stored_schemes(_by_name(tensors, model), model)


def distinct_head(tensors: Iterable[StoredTensor], model: ModelDescription) -> str | None:
    """Name the stored head, unless there is none or it repeats the embedding."""
    stored = _by_name(tensors, model)
    name = _head_name(stored)
    head = _matrix_of(stored, name) if name else None
    embedding = _matrix_of(stored, _key(model.embedding.name))
    if head is None or embedding is None or head is embedding or have_same_values(head, embedding):
        return None
    return name


def described_name(name: str, model: ModelDescription) -> str:
    """Return a tensor's name as the description spells it, but without a prefix."""
    name = NAME_PREFIX.sub("", name)
    for pattern, replacement in model.renames:
        name = re.sub(pattern, replacement, name)
    return name


def _with_stored_schemes(stored: _Stored, model: ModelDescription) -> ModelDescription:
    matrices = [part for part in model.parts() if isinstance(part, Linear | ExpertMatrices)]
    schemes = [*dict.fromkeys(filter(None, map(scheme_of, matrices)))]
    has_fp8 = any(tensor.dtype in StoredAs.FP8.value for tensor in stored.values())
    if schemes or has_fp8:
        schemes += [fp8_scheme(*model.fp8_block)] if model.fp8_block else []
        schemes += [fp8_scheme(WHOLE_ROW, WHOLE_ROW), fp8_scheme(1, WHOLE_ROW)]
    elif not any(each.unstacked_name for each in find(model, ExpertMatrices)):
        return model

    def linear(matrix: Linear) -> Linear:
        return _best_fit(stored, list(_candidates(stored, matrix, schemes)))

    def experts(matrices: ExpertMatrices) -> ExpertMatrices:
        apart = matrices.unstacked()
        modules = (_key(apart.name.format(expert)).removesuffix(".weight") for expert in range(apart.count))
        is_apart = apart is not matrices and any(_matrix_of(stored, module) for module in modules)
        forms = [apart, matrices] if is_apart else [matrices, apart]  # A fault is reported in the form that is there.
        return _best_fit(stored, [each for form in forms for each in _candidates(stored, form, schemes)])

    corrected: ModelDescription = map_pieces(map_pieces(model, Linear, linear), ExpertMatrices, experts)
    return corrected


def _candidates(stored: _Stored, matrix: AnyMatrix, schemes: list[Scheme]) -> Iterator[AnyMatrix]:
    """Yield the ways in which a matrix may be stored, beginning with the one that it is described with."""
    for scheme in dict.fromkeys([scheme_of(matrix), None, *schemes]):
        # These layouts keep a tensor's orientation, which the shape of a square one could not confirm.
        if not (matrix.transposed and scheme and scheme.layout.kind in (LayoutKind.FP8, LayoutKind.PACK_QUANTIZED)):
            yield _with_stored_details(stored, with_scheme(matrix, scheme))


def _with_stored_details(stored: _Stored, matrix: AnyMatrix) -> AnyMatrix:
    """Fill in what the headers tell of an integer format: the type of its scales, and its optional tensors."""
    scheme = scheme_of(matrix)
    tensors = matrix.matrix_tensors()
    if not (scheme and tensors.scales and tensors.scales.stored_as is StoredAs.FLOAT_SCALES):
        return matrix
    packing, layout = scheme
    if scales := stored.get(_key(tensors.scales.name)):
        packing = replace(packing, scale_type=_SCALE_TYPES.get(scales.dtype, packing.scale_type))
    if layout.kind is LayoutKind.PACK_QUANTIZED:
        weight = _key(tensors.matrix.name).removesuffix("_packed")
        if f"{weight}_zero_point" in stored:
            packing = replace(packing, zero=0, has_zero_points=True)
        if f"{weight}_g_idx" in stored:
            packing = replace(packing, is_reordered=True)
            layout = replace(layout, has_block_indices=True)
    elif tensors.block_indices and not packing.is_reordered:
        layout = replace(layout, has_block_indices=_key(tensors.block_indices.name) in stored)
    return with_scheme(matrix, Scheme(packing, layout))


def _best_fit(stored: _Stored, candidates: list[AnyMatrix]) -> AnyMatrix:
    """Return the first candidate whose tensors are all there. Failing that, return the one to report the fault by."""

    def fit(candidate: AnyMatrix) -> tuple[bool, bool]:
        fits = [_fault(stored.get(_key(spec.name)), spec, "") is None for spec in candidate.matrix_tensors() if spec]
        return all(fits), fits[0]

    return max(candidates, key=fit)


def _key(name: str) -> str:
    """Return a name without what varies among checkpoints: its prefix, and the `_inv` that some give their scales."""
    bare = NAME_PREFIX.sub("", name)
    return bare.removesuffix("_inv") if bare.endswith("_scale_inv") else bare


def _by_name(tensors: Iterable[StoredTensor], model: ModelDescription) -> _Stored:
    """Key the tensors by the description's spelling of their names."""
    stored = {}
    pooler_tensors = {table.name for table in find(model.pooler or (), Table)}
    for tensor in tensors:
        # A dense layer after the pooling has a file of its own, and is told from the others by that file's folder.
        with_folder = f"{tensor.file.parent.name}/{tensor.name}" if pooler_tensors else ""
        name = with_folder if with_folder in pooler_tensors else described_name(tensor.name, model)
        stored[_key(name)] = tensor
    embedding = _key(model.embedding.name)
    if model.head is None and not _matrix_of(stored, embedding) and (head := _head_name(stored)):
        # Of a tied pair, either may be the one that was saved.
        stored |= {name.replace(head, embedding, 1): stored[name] for name in stored if name.startswith(f"{head}.")}
    return stored


def _head_name(stored: _Stored) -> str | None:
    return next((name for name in _LM_HEAD_NAMES if _matrix_of(stored, name)), None)


def _matrix_of(stored: _Stored, module: str) -> StoredTensor | None:
    """Return the tensor with a module's weights or their codes."""
    return next(filter(None, (stored.get(f"{module}.{suffix}") for suffix in _MATRIX_SUFFIXES)), None)


def _checked(tensor: StoredTensor | None, wanted: TensorSpec, where: str) -> StoredTensor:
    """Return `tensor`, or raise if it is missing or its type or shape is not the wanted one."""
    if fault := _fault(tensor, wanted, where):
        raise ModelError(fault)
    assert tensor
    return tensor


def _fault(tensor: StoredTensor | None, wanted: TensorSpec, where: str) -> str | None:
    if tensor is None:
        return f"the weights in {where} lack the tensor {wanted.name}"
    if tensor.dtype not in wanted.stored_as.value:
        return f"the tensor {tensor.name} is {tensor.dtype}; supported are {', '.join(wanted.stored_as.value)}"
    # Writers of FP8 differ in whether they keep a dimension that has one scale.
    is_loose = wanted.stored_as is StoredAs.SCALES and _squeezed(tensor.shape) == _squeezed(wanted.shape)
    if tensor.shape != wanted.shape and not is_loose:
        return f"the tensor {tensor.name} has shape {list(tensor.shape)}, but config.json implies {list(wanted.shape)}"
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
