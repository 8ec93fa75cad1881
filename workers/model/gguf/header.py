"""Parses the header of a GGUF file, which holds its metadata and lists its tensors. Needs no torch.

The `gguf` package's reader needs the whole file, trusts its counts, and takes many seconds over a large vocabulary.
This one asks only for the bytes that it needs, so the file may be on the hub, and it decodes an array only on demand.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.model.description import ModelError
from workers.model.tensor_files import StoredTensor

MAGIC = b"GGUF"
VERSIONS = (2, 3)

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
"""The most metadata keys, and the most tensors, that a file may claim."""
MAX_ELEMENTS = 1 << 22
"""The most elements that the arrays of the metadata may have together. Gemma 4's have 1.3 million."""

_MAX_DIMENSIONS = 4
_FIRST_READ_BYTES = 256 << 10
_LARGEST_READ_BYTES = 4 << 20
_BULK_BYTES = 128 << 10
_STRINGS_BETWEEN_BULKS = 32

# The types of a metadata value, by the file's numbers for them. Each scalar has its `struct` code.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    """How a tensor's elements are stored: in blocks of `block` elements that take `block_bytes`."""

    name: str
    number: int  # in the file
    block: int
    block_bytes: int


TENSOR_TYPES = {
    each.name: each
    for each in (
        TensorType("F32", number=0, block=1, block_bytes=4),
        TensorType("F16", number=1, block=1, block_bytes=2),
        TensorType("BF16", number=30, block=1, block_bytes=2),
        TensorType("Q8_0", number=8, block=32, block_bytes=34),
        TensorType("Q4_0", number=2, block=32, block_bytes=18),
        TensorType("Q4_1", number=3, block=32, block_bytes=20),
        TensorType("Q5_0", number=6, block=32, block_bytes=22),
        TensorType("Q5_1", number=7, block=32, block_bytes=24),
        TensorType("Q4_K", number=12, block=256, block_bytes=144),
        TensorType("Q5_K", number=13, block=256, block_bytes=176),
        TensorType("Q6_K", number=14, block=256, block_bytes=210),
        TensorType("IQ4_NL", number=20, block=32, block_bytes=18),
        TensorType("IQ4_XS", number=23, block=256, block_bytes=136),
        TensorType("MXFP4", number=39, block=32, block_bytes=17),
    )
}
_TYPES_BY_NUMBER = {each.number: each for each in TENSOR_TYPES.values()}


@dataclass(frozen=True)
class FileBytes:
    """A file that may be on this machine or on the hub."""

    path: Path
    size: int
    read: Callable[[range], bytes]


@dataclass(frozen=True)
class _Array:
    """Where an array of the metadata lies."""

    element_type: int
    count: int
    span: range


@dataclass(frozen=True)
class Header:
    """The header of one file. Shapes are outermost first, as torch has them."""

    file: FileBytes
    length: int  # in bytes
    tensors: tuple[StoredTensor, ...]
    _values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value of the metadata. An array is read from the file now, as a list."""
        value = self._values.get(key, default)
        if not isinstance(value, _Array):
            return value
        data = self.file.read(value.span)
        if value.element_type == _STRING:
            return _decode_strings(data, value.count)
        return list(struct.unpack(f"<{value.count}{_SCALARS[value.element_type]}", data))

    def count(self, key: str) -> int:
        """Return the length of an array without reading it, or 0 if the key holds no array."""
        value = self._values.get(key)
        return value.count if isinstance(value, _Array) else 0

    def scalars(self, prefix: str = "") -> dict[str, Any]:
        """Return the values other than arrays whose keys start with `prefix`, by the rest of their keys."""
        return {
            key.removeprefix(prefix): value
            for key, value in self._values.items()
            if key.startswith(prefix) and not isinstance(value, _Array)
        }


def parse_header(file: FileBytes) -> Header:
    """Parse a header, or raise `ModelError`. The tensors' bytes need not be there."""
    cursor = _Cursor(file)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise ModelError(f"{file.path} is not a GGUF file")
    if (version := cursor.scalar("I")) not in VERSIONS:
        found = "big-endian" if version and not version & 0xFFFF else f"version {version}"
        raise ModelError(f"{file.path} is {found} GGUF; supported are the little-endian versions 2 and 3")
    tensor_count = cursor.count("tensors", most=MAX_ENTRIES)
    key_count = cursor.count("metadata keys", most=MAX_ENTRIES)
    values = {cursor.string(): cursor.value() for _ in range(key_count)}
    entries = [cursor.tensor_entry() for _ in range(tensor_count)]

    alignment = values.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file.path, f"general.alignment is {alignment!r}, which is no power of two")
    data_start = cursor.position + -cursor.position % alignment
    tensors = tuple(_stored_tensor(file.path, entry, data_start) for entry in entries)
    return Header(file=file, length=cursor.position, tensors=tensors, _values=values)


def damaged(path: Path, cause: str) -> ModelError:
    """Return the error to raise for a file that starts as GGUF and cannot be read as such."""
    return ModelError(f"{path} is truncated or damaged: {cause}")


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_number: int
    offset: int  # from the start of the tensors' bytes


class _Cursor:
    """Reads a header from front to back, fetching more of the file as it goes."""

    def __init__(self, file: FileBytes) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()
        self._elements_left = MAX_ELEMENTS

    def take(self, length: int) -> bytearray:
        self._skip(length)
        return self._data[self.position - length : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, things: str, most: int) -> int:
        count: int = self.scalar("Q")
        if count > most:
            raise damaged(self._file.path, f"its header claims {count:,} {things}")
        return count

    def string(self) -> str:
        return self.take(self.scalar("Q")).decode(errors="replace")

    def value(self) -> Any:
        value_type = self.scalar("I")
        if value_type == _STRING:
            return self.string()
        return self._array() if value_type == _ARRAY else self.scalar(self._code_of(value_type))

    def tensor_entry(self) -> _TensorEntry:
        name = self.string()
        if not 1 <= (dimensions := self.scalar("I")) <= _MAX_DIMENSIONS:
            raise damaged(self._file.path, f"its header claims a tensor of {dimensions:,} dimensions")
        *sizes, type_number, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12))
        return _TensorEntry(name=name, shape=tuple(reversed(sizes)), type_number=type_number, offset=offset)

    def _array(self) -> _Array:
        element_type = self.scalar("I")
        count = self.count("elements in an array", most=self._elements_left)
        self._elements_left -= count
        start = self.position
        if element_type == _STRING:
            self._skip_strings(count)
        else:
            self._skip(count * struct.calcsize(self._code_of(element_type)))
        return _Array(element_type=element_type, count=count, span=range(start, self.position))

    def _skip_strings(self, count: int) -> None:
        """Step over strings, in bulk wherever that works, and one by one past those where it does not."""
        while count:
            self._fetch_until(min(self.position + _BULK_BYTES, self._file.size, MAX_HEADER_BYTES))
            ends = _ends_of_strings(self._data[self.position : self.position + _BULK_BYTES])[:count]
            self._skip(int(ends[-1]) if len(ends) else 0)
            count -= len(ends)
            for _ in range(min(count, _STRINGS_BETWEEN_BULKS)):
                self._skip(self.scalar("Q"))
                count -= 1

    def _code_of(self, value_type: int) -> str:
        if value_type not in _SCALARS:
            raise damaged(self._file.path, f"its metadata has a value of the unknown type {value_type}")
        return _SCALARS[value_type]

    def _skip(self, length: int) -> None:
        self.position += length
        self._fetch_until(self.position)

    def _fetch_until(self, end: int) -> None:
        fetched = len(self._data)
        if end <= fetched:
            return
        file = self._file
        if end > file.size:
            raise damaged(file.path, f"it has {file.size:,} bytes, and its header alone needs at least {end:,}")
        if end > MAX_HEADER_BYTES:
            raise damaged(file.path, f"its header claims over {MAX_HEADER_BYTES:,} bytes")
        ahead = fetched + min(max(fetched, _FIRST_READ_BYTES), _LARGEST_READ_BYTES)
        self._data += file.read(range(fetched, min(max(end, ahead), file.size)))


def _ends_of_strings(data: bytearray) -> NDArray[np.int64]:
    """Return where each of the strings at the start of `data` ends, for as many as can be told without a loop.

    A string is its length in 8 bytes, the last of which is 0, and then its text. So a text is guessed to begin wherever
    a zero byte is followed by another byte, and the guesses hold for as long as each string ends where the next begins.
    """
    if len(data) <= _LENGTH.size:
        return np.empty(0, np.int64)
    is_zero = np.frombuffer(data, np.uint8)[_LENGTH.size - 1 :] == 0
    starts = np.flatnonzero(is_zero[:-1] > is_zero[1:])
    length_at = np.ndarray(len(data) - _LENGTH.size, dtype="<i8", buffer=data, strides=(1,))
    ends: NDArray[np.int64] = starts + _LENGTH.size + length_at[starts]
    follows = np.append(starts == np.append(0, ends)[:-1], False)
    return ends[: follows.argmin()]


def _stored_tensor(path: Path, entry: _TensorEntry, data_start: int) -> StoredTensor:
    if (tensor_type := _TYPES_BY_NUMBER.get(entry.type_number)) is None:
        raise ModelError(
            f"the tensor {entry.name} in {path} has the type {_name_of_type(entry.type_number)}; "
            f"supported are {', '.join(TENSOR_TYPES)}"
        )
    if entry.shape[-1] % tensor_type.block:
        raise damaged(path, f"the rows of {entry.name} are not whole blocks of {tensor_type.name}")
    start = data_start + entry.offset
    length = prod(entry.shape) // tensor_type.block * tensor_type.block_bytes
    return StoredTensor(
        file=path, name=entry.name, shape=entry.shape, dtype=tensor_type.name, span=range(start, start + length)
    )


def _name_of_type(number: int) -> str:
    from gguf import GGMLQuantizationType

    return next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")


def _decode_strings(data: bytes, count: int) -> list[str]:
    strings = []
    end = 0
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end].decode(errors="replace"))
    return strings
