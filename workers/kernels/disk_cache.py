"""Keeps compiled kernels on disk. The cache is disposable: whatever is wrong with it costs only a compilation."""

import hashlib
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("muntin")


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "muntin"


class CheckedFolder:
    """A folder whose files each have a checksum beside them, since damaged machine code may load and then run wrong."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str) -> bytes | None:
        """Return what was written under `name`, or None if it is missing or damaged."""
        try:
            checksum = (self.path / f"{name}.sha256").read_bytes()
            contents = (self.path / name).read_bytes()
        except OSError:
            return None
        if checksum != _checksum(name, contents):
            logger.warning("%s is damaged, so its kernel is compiled again.", self.path / name)
            return None
        return contents

    def write(self, name: str, contents: bytes) -> None:
        """Store a file, or raise `OSError`. Other processes may read and write the same name meanwhile."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._replace(name, contents)
        self._replace(f"{name}.sha256", _checksum(name, contents))

    def _replace(self, name: str, contents: bytes) -> None:
        partial = self.path / f"{secrets.token_hex(8)}.partial"
        try:
            partial.write_bytes(contents)
            partial.replace(self.path / name)
        finally:
            with suppress(OSError):
                partial.unlink()


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + contents).hexdigest().encode()
