"""The format of one file of the weight cache: its tensors, then an index, and then a footer.

The index holds a pickle of each matrix, in the order of loading, in which a tensor is only its place in the file. The
footer holds the key, and a digest of every byte before it. Both must be found right before anything is used.
"""

import hashlib
import io
import mmap
import os
import pickle
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.kernels.cpu.checksum import PAGE_BYTES, checksum
from workers.kernels.file_pages import FilePages
from workers.kernels.interface import Matrix

FORMAT = b"muntin-weights-1"
ALIGNMENT = 128

CHUNK_BYTES = 2 << 20
"""What is written and summed at once. Linux can then keep each chunk in one huge page, and map it so."""

_CHUNKS_PER_TASK = 16
_FOOTER = struct.Struct("<16s32sQ32s")  # the format, the key, where the index starts, and the digest


class DamagedFile(OSError):
    """A file of the weight cache does not hold what was written to it."""


class StaleFile(OSError):
    """A file of the weight cache was written from other weights, or by other code."""


class _TensorPlace(NamedTuple):
    """Stands for a tensor in a pickle."""

    start: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_on_host: bool


class FileWriter:
    """Writes matrices to an open file. It never maps the file, so a full disk is an `OSError` and not a SIGBUS."""

    def __init__(self, file: BinaryIO, key: bytes) -> None:
        self._file = file
        self._key = key
        self._chunk = np.empty(CHUNK_BYTES, np.uint8)
        self._position = 0
        self._checksums: list[int] = []
        self._index: list[bytes] = []

    def add(self, matrix: Matrix) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled, self._write_tensor).dump(matrix)
        self._index.append(pickled.getvalue())

    def finish(self) -> None:
        index_start = self._position
        self._write(np.frombuffer(pickle.dumps(self._index), np.uint8))
        self._pad_to(PAGE_BYTES)
        if rest := self._position % CHUNK_BYTES:
            self._write_chunk(self._chunk[:rest])
        self._file.write(_FOOTER.pack(FORMAT, self._key, index_start, _digest(self._checksums, index_start)))
        self._file.truncate()
        self._file.flush()

    def _write_tensor(self, tensor: torch.Tensor) -> _TensorPlace:
        """Write the memory that a tensor spans. Its strides are kept, since kernels may rely on them."""
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))
        self._pad_to(ALIGNMENT if span.nbytes % mmap.PAGESIZE else mmap.PAGESIZE)  # Experts are mapped by the page.
        start = self._position
        self._write(span.view(torch.uint8).cpu().numpy())
        return _TensorPlace(
            start=start,
            size=self._position - start,
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            is_on_host=tensor.is_cpu,
        )

    def _pad_to(self, multiple: int) -> None:
        self._write(np.zeros(-self._position % multiple, np.uint8))

    def _write(self, data: NDArray[np.uint8]) -> None:
        while len(data):
            filled = self._position % CHUNK_BYTES
            count = min(len(data), CHUNK_BYTES - filled)
            self._chunk[filled : filled + count] = data[:count]
            self._position += count
            data = data[count:]
            if filled + count == CHUNK_BYTES:
                self._write_chunk(self._chunk)

    def _write_chunk(self, chunk: NDArray[np.uint8]) -> None:
        self._checksums.append(checksum(chunk))
        self._file.write(chunk.data)


class MappedFile:
    """Reads a file that has the given key. Its mapping lasts as long as any tensor that points into it."""

    def __init__(self, file: BinaryIO, key: bytes) -> None:
        size = os.fstat(file.fileno()).st_size - _FOOTER.size
        if size <= 0 or size % PAGE_BYTES:
            raise DamagedFile("it has the wrong length")
        footer = os.pread(file.fileno(), _FOOTER.size, size).ljust(_FOOTER.size)
        stored_format, stored_key, self._index_start, self._digest = _FOOTER.unpack(footer)
        if (stored_format, stored_key) != (FORMAT, key):
            raise StaleFile("it was written from other weights, or by another version")
        self._mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)  # What has to come from the disk is read into huge pages.
        self._bytes = np.frombuffer(self._mapping, np.uint8)

    def check(
        self,
        threads: int,
        known: Sequence[int] | None = None,
        checked: Callable[[float], None] = lambda share: None,
        stays_mapped: bool = False,
    ) -> list[int]:
        """Return the checksums of the chunks. Raise `DamagedFile` unless all are right.

        Given those that are `known` from a check of the same file, only what must come from the disk is summed again.
        `checked` is told the share that is done so far. Unless it `stays_mapped`, the file may be larger than memory.
        """
        chunks = [self._bytes[start : start + CHUNK_BYTES] for start in range(0, len(self._bytes), CHUNK_BYTES)]
        checksums = list(known or [0] * len(chunks))
        due = [index for index, chunk in enumerate(chunks) if not (known and _pages_of(chunk).is_resident())]
        tasks = [due[start : start + _CHUNKS_PER_TASK] for start in range(0, len(due), _CHUNKS_PER_TASK)]

        def sum_chunks(indices: list[int]) -> None:
            for index in indices:
                _populate(chunks[index])
                checksums[index] = checksum(chunks[index])
                if not stays_mapped:
                    _pages_of(chunks[index]).drop()

        with ThreadPoolExecutor(threads, "checksums") as pool:
            for done, _ in enumerate(pool.map(sum_chunks, tasks), start=1):
                checked(done / len(tasks))
        if _digest(checksums, self._index_start) != self._digest:
            raise DamagedFile("its checksum is wrong")
        return checksums

    def pin(self, skipped: Sequence[torch.Tensor] = ()) -> None:
        """Map the file, and keep it in memory as a process's own weights would be, except for some of its tensors."""
        starts = [tensor.data_ptr() - self._bytes.ctypes.data for tensor in skipped]
        stops = [start + tensor.nbytes for start, tensor in zip(starts, skipped, strict=True)]
        for start, stop in zip([0, *stops], [*starts, len(self._bytes)], strict=True):
            _populate(self._bytes[start:stop])
            _pages_of(self._bytes[start:stop]).pin()

    def matrices(self, copy_to: torch.device | None) -> Iterator[Matrix]:
        """Yield the matrices in order. Their tensors are read-only views of the file, or copies on a device."""
        with warnings.catch_warnings(action="ignore"):  # torch warns that it has no read-only tensors
            memory = torch.frombuffer(self._mapping, dtype=torch.uint8)

        def tensor_at(place: _TensorPlace) -> torch.Tensor:
            span = memory[place.start : place.start + place.size]
            if copy_to:
                span = span.to("cpu" if place.is_on_host else copy_to, copy=True)
            return span.view(place.dtype).as_strided(place.shape, place.strides)

        for pickled in pickle.loads(self._mapping[self._index_start :]):
            yield _Unpickler(io.BytesIO(pickled), tensor_at).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, write_tensor: Callable[[torch.Tensor], _TensorPlace]) -> None:
        super().__init__(file)
        self._write_tensor = write_tensor

    def persistent_id(self, value: Any) -> _TensorPlace | None:
        return self._write_tensor(value) if isinstance(value, torch.Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, tensor_at: Callable[[_TensorPlace], torch.Tensor]) -> None:
        super().__init__(file)
        self._tensor_at = tensor_at

    def persistent_load(self, place: _TensorPlace) -> torch.Tensor:
        return self._tensor_at(place)


def _populate(part: NDArray[np.uint8]) -> None:
    if not _pages_of(part).populate():
        raise DamagedFile("part of it cannot be read")


def _pages_of(part: NDArray[np.uint8]) -> FilePages:
    return FilePages(part.ctypes.data, len(part))


def _digest(checksums: Sequence[int], index_start: int) -> bytes:
    return hashlib.sha256(np.array([*checksums, index_start], np.uint64).tobytes()).digest()
