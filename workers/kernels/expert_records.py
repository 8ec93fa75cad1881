"""A MoE layer's experts as every back end holds them: each is one run of bytes, so that it can be fetched whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass, replace
from math import prod
from typing import Any, TypeVar

import torch

from kvcache.slabs import allocate

_TENSOR_ALIGNMENT = 128

T = TypeVar("T")


@dataclass(frozen=True)
class RecordField:
    """Where one of an expert's tensors lies in its record."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def view(self, record: torch.Tensor) -> torch.Tensor:
        return record[self.start :][: prod(self.shape) * self.dtype.itemsize].view(self.dtype).view(self.shape)


@dataclass(eq=False)
class ExpertRecords:
    """This rank's experts of one layer. A GPU's expert cache may move `records` between its device and the host."""

    records: torch.Tensor  # [experts, bytes] of uint8
    form: Any  # one expert in a back end's own form, with a `RecordField` in place of each tensor

    @classmethod
    def of(cls, experts: Iterable[Any], count: int, device: torch.device, alignment: int) -> "ExpertRecords":
        """Copy `count` experts of one form, one by one. A record's length is a multiple of `alignment`."""
        layer = None
        for index, expert in enumerate(experts):
            form, tensors, size = _laid_out(expert)
            size += -size % alignment
            layer = layer or cls(allocate(count * size, torch.uint8, device).view(count, size), form)
            assert form == layer.form, "a layer's experts are all alike"
            for field, tensor in tensors:
                field.view(layer.records[index]).copy_(tensor)
        assert layer
        return layer

    def __len__(self) -> int:
        return len(self.records)

    @property
    def record_bytes(self) -> int:
        return self.records.shape[1]

    def expert(self, index: int) -> Any:
        """Return one expert in the back end's form, as views of its record."""
        return self.with_fields(lambda field: field.view(self.records[index]))

    def with_fields(self, convert: Callable[[RecordField], torch.Tensor]) -> Any:
        return _map_leaves(self.form, RecordField, convert)


def _laid_out(expert: Any) -> tuple[Any, list[tuple[RecordField, torch.Tensor]], int]:
    """Return an expert's form, its tensors with their fields, and the bytes that they span."""
    tensors = []
    size = 0

    def place(tensor: torch.Tensor) -> RecordField:
        nonlocal size
        field = RecordField(start=size + -size % _TENSOR_ALIGNMENT, dtype=tensor.dtype, shape=tuple(tensor.shape))
        tensors.append((field, tensor))
        size = field.start + tensor.nbytes
        return field

    return _map_leaves(expert, torch.Tensor, place), tensors, size


def _map_leaves(within: Any, kind: type[T], convert: Callable[[T], Any]) -> Any:
    """Convert each instance of `kind` in some dataclasses and plain tuples."""
    if isinstance(within, kind):
        return convert(within)
    if type(within) is tuple:
        return tuple(_map_leaves(child, kind, convert) for child in within)
    if is_dataclass(within) and not isinstance(within, type):
        fields = within.__dataclass_fields__
        return replace(within, **{name: _map_leaves(getattr(within, name), kind, convert) for name in fields})
    return within
