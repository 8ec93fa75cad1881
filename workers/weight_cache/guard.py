"""Notices that a mapped file has been written to, before anything that was computed from it is used."""

import os
from dataclasses import dataclass
from typing import BinaryIO, Self

from workers.weight_cache.file import DamagedFile, MappedFile


@dataclass(frozen=True)
class FileStamp:
    """The state in which an open file was checked. Any process of the node can guard the file by it."""

    path: str  # through its holder's descriptor, which still leads to the file once that is deleted or replaced
    key: bytes
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: BinaryIO, key: bytes) -> Self:
        status = os.fstat(file.fileno())
        return cls(
            path=f"/proc/{os.getpid()}/fd/{file.fileno()}",
            key=key,
            inode=status.st_ino,
            size=status.st_size,
            modified=status.st_mtime_ns,
            changed=status.st_ctime_ns,
        )


class FileGuard:
    """Watches one file, at the cost of an `fstat` for each check."""

    def __init__(self, file: BinaryIO, stamp: FileStamp) -> None:
        self.stamp = stamp
        self._file = file
        self._changed = stamp.changed

    @classmethod
    def of_other_rank(cls, stamp: FileStamp) -> Self:
        return cls(open(stamp.path, "rb"), stamp)

    def check(self) -> None:
        """Raise `DamagedFile` if the file may no longer hold the bytes that were checked."""
        status = os.fstat(self._file.fileno())
        if status.st_size != self.stamp.size or status.st_mtime_ns != self.stamp.modified:
            raise DamagedFile("its file in the weight cache was written to while it was in use")
        if status.st_ctime_ns != self._changed:
            # Deleting the file or changing its owner does no harm. But a writer may also have set the time back.
            MappedFile(self._file, self.stamp.key).check(threads=1)
            self._changed = status.st_ctime_ns

    def close(self) -> None:
        self._file.close()
