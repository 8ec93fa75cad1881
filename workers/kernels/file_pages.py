"""Brings parts of a read-only mapped file into a process's memory, and takes them out again."""

import ctypes
import errno
import mmap
from typing import NamedTuple

_MADV_POPULATE_READ = 22
_READ_AHEAD_BYTES = 512 << 10
"""Linux reads no more for one call than the disk takes in one request."""

_libc = ctypes.CDLL(None, use_errno=True)


class FilePages(NamedTuple):
    """Some whole pages of a mapping, which the caller must keep alive."""

    address: int
    size: int

    def is_resident(self) -> bool:
        """Say whether the page cache has them all."""
        pages = ctypes.create_string_buffer(-(-self.size // mmap.PAGESIZE))
        return not _libc.mincore(*self._arguments, pages) and 0 not in pages.raw

    def read_ahead(self) -> None:
        """Start to read them from the disk, if need be, without mapping them."""
        for start in range(0, self.size, _READ_AHEAD_BYTES):
            FilePages(self.address + start, min(_READ_AHEAD_BYTES, self.size - start))._advise(mmap.MADV_WILLNEED)

    def populate(self) -> bool:
        """Map them, and say whether all could be read. That is faster than faults, and a failure is no SIGBUS."""
        self._advise(mmap.MADV_NORMAL)
        failed = self._advise(_MADV_POPULATE_READ)
        return not (failed and ctypes.get_errno() in (errno.EFAULT, errno.EIO))  # Linux before 5.14 answers EINVAL.

    def drop(self) -> None:
        """Unmap them, and leave them to the page cache.

        Their different advice makes them an area of their own. Otherwise Linux would map up to 2 MiB of them again
        with any neighbouring page.
        """
        self._advise(mmap.MADV_RANDOM)
        self._advise(mmap.MADV_DONTNEED)

    def pin(self) -> None:
        """Keep them in memory, if RLIMIT_MEMLOCK allows."""
        _libc.mlock(*self._arguments)

    def unpin(self) -> None:
        _libc.munlock(*self._arguments)

    @property
    def _arguments(self) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)

    def _advise(self, advice: int) -> int:
        result: int = _libc.madvise(*self._arguments, advice)
        return result
