"""Remembers, until the machine restarts, what a load has found out about an entry, so that the next need not."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

_DIGEST_BYTES = 32


class Note:
    """A small file with one value, which holds only in one boot and container, and while `subject` stays the same.

    A note that is missing, damaged or out of date reads as None, and one that cannot be written is dropped.
    """

    def __init__(self, path: Path, subject: object) -> None:
        self._path = path
        self._subject = subject

    def read(self) -> Any:
        with suppress(OSError):
            contents = self._path.read_bytes()
            value = contents[_DIGEST_BYTES:]
            if contents[:_DIGEST_BYTES] == self._digest(value):
                return json.loads(value)
        return None

    def write(self, value: object) -> None:
        encoded = json.dumps(value).encode()
        with suppress(OSError):
            self._path.write_bytes(self._digest(encoded) + encoded)

    def _digest(self, value: bytes) -> bytes:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/mnt")
        return hashlib.sha256(repr((machine, self._subject, value)).encode()).digest()
