"""The weight cache's folder, which all processes of a node share: who writes a file, and what is evicted for it.

An entry is `NAME.partial` while it is written, and then `NAME.weights`. `NAME.used` has the time of its last use,
and any other `NAME.*` is a note on it.

Whoever writes or maps a file holds a lock on it, which ends with the process, however that ends. So a partial file
without a lock is an orphan, and a whole one may be evicted. No wait for another process is without a limit.
"""

import errno
import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from workers.kernels.disk_cache import cache_root
from workers.weight_cache.notes import Note

FREE_SHARE = 0.15
MOST_FREE_BYTES = 32 << 30
"""The cache leaves free that share of its disk or that many bytes, whichever is less."""

LOCK_SECONDS = 5.0
"""The longest wait for a lock. The folder's own is held only to evict files, and to create or rename one."""

STALL_SECONDS = 30.0
"""How long another writer may write nothing before the wait for it is given up."""

NAME_LENGTH = 32
_ANY_NAME = "[0-9a-f]" * NAME_LENGTH  # Nothing else in the folder is counted or removed.
_POLL_SECONDS = 0.02


def default_path() -> Path:
    return Path(os.environ.get("MUNTIN_WEIGHT_CACHE_DIR") or cache_root() / "weights")


class CacheFolder:
    """Keeps the folder's files within `limit` bytes. Each method raises `OSError` if the folder cannot be used."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self._limit = limit

    def open(self, name: str) -> BinaryIO | None:
        """Open an entry, if there is one, and keep it from eviction until it is closed and unmapped."""
        try:
            file = self._whole(name).open("rb")
        except FileNotFoundError:
            return None
        if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):  # Its index is a pickle, which can run code.
            file.close()
            raise PermissionError(f"{file.name} belongs to another user")
        with suppress(OSError):  # A folder that cannot be written is still worth reading.
            _lock(file, fcntl.LOCK_SH, LOCK_SECONDS)
            self._whole(name).with_suffix(".used").touch()
        return file

    def note(self, name: str, topic: str, subject: object) -> Note:
        return Note(self.path / f"{name}.{topic}", subject)

    def discard(self, name: str, file: BinaryIO) -> None:
        """Remove an entry that is damaged or stale, unless another process has replaced it since it was opened."""
        with self._locked(), suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), self._whole(name).stat()):
                self._whole(name).unlink()

    def trim(self) -> None:
        """Remove orphans, and evict entries while the folder is over a limit that has been lowered."""
        with suppress(OSError), self._locked(seconds=0):
            self._remove_orphans()
            excess = self._taken() - self._limit
            for entry in self._evictable() if excess > 0 else []:
                excess -= _evict(entry)
                if excess <= 0:
                    break

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[BinaryIO | None]:
        """Make room for about `size` bytes, and give a file that becomes the entry if the block ends without error.

        Give None if another process has written the entry, or is writing it.
        """
        partial = self._partial(name)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = None
        with self._locked():
            self._remove_orphans()
            if not partial.exists() and not self._whole(name).exists():
                self._make_room(size)
                file = partial.open("xb")
                _lock(file, fcntl.LOCK_EX, LOCK_SECONDS)
        if file is None:
            yield None
            return
        with file:
            try:
                file.truncate(size)  # Other writers count this length.
                yield file
                with self._locked():
                    self._make_room(0)  # Padding may have made it longer.
                    self._whole(name).with_suffix(".used").touch()
                    partial.replace(self._whole(name))
                    _try_lock(file, fcntl.LOCK_UN)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            Thread(target=_sync_or_empty, args=(os.dup(file.fileno()),), name="weight cache", daemon=True).start()

    def scratch_file(self, size: int) -> BinaryIO:
        """Open a file without a name, for about `size` bytes. It counts against the free disk, but not the limit."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            CacheFolder(self.path, limit=sys.maxsize)._make_room(size)
        return tempfile.TemporaryFile(dir=self.path)

    def wait_for_writer(self, name: str, written: Callable[[float], None]) -> None:
        """Return once nobody is writing the entry. `written` is told the share that is done so far."""
        partial = self._partial(name)
        last_write = None
        deadline = 0.0
        with suppress(FileNotFoundError):
            while _is_in_use(partial):
                status = partial.stat()
                if status.st_mtime_ns != last_write:
                    last_write = status.st_mtime_ns
                    deadline = time.monotonic() + STALL_SECONDS
                    written(min(1.0, 512 * status.st_blocks / max(1, status.st_size)))
                elif time.monotonic() > deadline:
                    raise TimeoutError(f"another process has not added to {partial} for {STALL_SECONDS:g} s")
                time.sleep(_POLL_SECONDS)

    def _make_room(self, size: int) -> None:
        """Evict the entries that were used longest ago, but none at all if that would not be enough."""
        disk = shutil.disk_usage(self.path)
        promised = sum(max(0, each.st_size - 512 * each.st_blocks) for each in self._statuses("partial"))
        over_limit = self._taken() + size - self._limit
        reserve = int(FREE_SHARE * (disk.used + disk.free))
        if "KUBERNETES_SERVICE_HOST" not in os.environ:  # A kubelet evicts pods by the share of the disk that is free.
            reserve = min(reserve, MOST_FREE_BYTES)
        over_disk = size + promised + reserve - disk.free if size else 0
        excess = max(over_limit, over_disk)
        if excess <= 0:
            return
        entries = self._evictable()
        spare = sum(entry.stat().st_size for entry in entries)
        if over_limit > spare:
            raise OSError(errno.EDQUOT, f"weight_cache, {self._limit >> 20:,} MiB, has no room for them")
        if over_disk > spare:
            raise OSError(errno.ENOSPC, f"they would leave less than {reserve >> 20:,} MiB of the disk free")
        for entry in entries:
            excess -= _evict(entry)
            if excess <= 0:
                break

    def _taken(self) -> int:
        return sum(each.st_size for each in self._statuses("partial") + self._statuses("weights"))

    def _statuses(self, suffix: str) -> list[os.stat_result]:
        statuses = []
        for path in self.path.glob(f"{_ANY_NAME}.{suffix}"):
            with suppress(FileNotFoundError):
                statuses.append(path.stat())
        return statuses

    def _evictable(self) -> list[Path]:
        """List the entries that no process has open, from the least recently used on."""
        entries = self.path.glob(f"{_ANY_NAME}.weights")
        return sorted((entry for entry in entries if not _is_in_use(entry)), key=_last_use)

    def _remove_orphans(self) -> None:
        for path in self.path.glob(f"{_ANY_NAME}.*"):
            if not (_is_in_use(path) if path.suffix == ".partial" else path.with_suffix(".weights").exists()):
                path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self, seconds: float = LOCK_SECONDS) -> Iterator[None]:
        with (self.path / "muntin.lock").open("ab") as lock:
            _lock(lock, fcntl.LOCK_EX, seconds)
            yield

    def _whole(self, name: str) -> Path:
        return self.path / f"{name}.weights"

    def _partial(self, name: str) -> Path:
        return self.path / f"{name}.partial"


def _sync_or_empty(descriptor: int) -> None:
    """Wait for a file to reach the disk. If it does not, empty it, which those who have mapped it notice.

    Some file systems tell only now that they are full, and would give zeros once the pages had left memory.
    """
    try:
        os.fsync(descriptor)
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


def _try_lock(file: BinaryIO, operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock(file: BinaryIO, operation: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not _try_lock(file, operation):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"another process has kept {file.name} locked for {seconds:g} s")
        time.sleep(_POLL_SECONDS)


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:  # NFS gives an exclusive lock only to a writer.
            return not _try_lock(file, fcntl.LOCK_EX)
    except FileNotFoundError:
        return False
    except PermissionError:  # It is another user's.
        return True


def _last_use(entry: Path) -> int:
    try:
        return entry.with_suffix(".used").stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def _evict(entry: Path) -> int:
    """Remove an entry, and return the bytes that it took."""
    size = entry.stat().st_size
    for path in entry.parent.glob(f"{entry.stem}.*"):
        path.unlink(missing_ok=True)
    return size
