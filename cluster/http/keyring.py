"""The API keys that a gateway accepts: those in its environment, and those in the keys file, which it follows."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.config import ConfigError
from cluster.keys_file import ENVIRONMENT_PREFIX, NamedKey, digest_of, parse_keys, read_content

logger = logging.getLogger("muntin")

POLL_SECONDS = 0.5
"""How often the keys file is read. Comparing its bytes notices every way of replacing it, on any file system."""

MAX_UNSETTLED_READS = 4
"""A file that differs at this many reads in a row is taken as it is, so that steady edits delay no revocation."""


@dataclass(frozen=True)
class Caller:
    """The holder of an API key."""

    name: str = ""  # for the log and the metrics
    tenant: str = ""  # owns a prefix cache and a turn in the queues; it has no slash
    models: frozenset[str] | None = None  # None allows all
    max_requests: int | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


ANYONE = Caller()
"""Whoever calls a server that has no API keys."""

Callers = dict[bytes, Caller]
"""By the SHA-256 digest of a key. The time that a look-up takes therefore reveals nothing of any key."""


class Keyring:
    """Finds the holder of a key."""

    def __init__(self) -> None:
        self._from_environment = _read_environment()
        self._file: _FollowedFile | None = None

    @property
    def is_required(self) -> bool:
        """Whether callers need a key. They do if there is a keys file, even one that is empty or cannot be read."""
        return bool(self._from_environment or self._file)

    @property
    def has_file(self) -> bool:
        return self._file is not None

    @property
    def has_rivals(self) -> bool:
        """Whether one key must leave room for others. A file may gain a key at any time."""
        return len(self._from_environment) > 1 or self._file is not None

    @property
    def file_is_ok(self) -> bool | None:
        """Whether the keys file was accepted when it last changed, or None if there is no such file."""
        return self._file.is_ok if self._file else None

    @property
    def lacks_file(self) -> bool:
        """Whether there should be keys from a file, and none has been read yet."""
        return self._file is not None and self._file.callers is None

    def find(self, digest: bytes) -> Caller | None:
        from_file = self._file.callers if self._file else None
        return (from_file or {}).get(digest) or self._from_environment.get(digest)

    def use_file(self, path: Path | None) -> None:
        """Take keys from `path` from now on. Until it can be read, those of the last file go on serving."""
        if path is None:
            self._file = None
        elif self._file is None or path != self._file.path:
            self._file = _FollowedFile(path, callers=self._file.callers if self._file else None)

    def refresh(self) -> None:
        """Look for a change of the keys file. Call this every `POLL_SECONDS`, on a thread."""
        if file := self._file:
            file.refresh()


class _FollowedFile:
    """One keys file, and the last good keys."""

    def __init__(self, path: Path, callers: Callers | None) -> None:
        self.path = path
        self.callers = callers
        self.is_ok = False
        self._unsettled_reads = 0
        self._last_read = self._last_judged = self._read()
        self._judge()

    def refresh(self) -> None:
        """Adopt a change once two reads in a row agree.

        Half of a file may be valid, and yet lack some keys, the end of a key, or a key's limits.
        """
        previous, self._last_read = self._last_read, self._read()
        self._unsettled_reads = 0 if self._last_read == previous else self._unsettled_reads + 1
        if self._last_read != self._last_judged and self._unsettled_reads % MAX_UNSETTLED_READS == 0:
            self._last_judged = self._last_read
            self._judge()

    def _read(self) -> bytes | str:
        """Return the file's bytes, or the reason why there are none."""
        try:
            return read_content(self.path)
        except ConfigError as error:
            return str(error)

    def _judge(self) -> None:
        if isinstance(self._last_read, str):
            return self._refuse(self._last_read)
        try:
            self._adopt(parse_keys(self._last_read, self.path))
        except ConfigError as error:
            self._refuse(str(error))

    def _refuse(self, cause: str) -> None:
        self.is_ok = False
        outcome = "It admits nobody until it is mended" if self.callers is None else "The last keys stay in use"
        logger.error("%s. %s.", cause, outcome)

    def _adopt(self, keys: Sequence[NamedKey]) -> None:
        callers: Callers = {}
        for key in keys:
            # The tenant follows the name, so that a rotated key keeps its prefix cache and its turn.
            tenant = f"name-{digest_of(key.name.encode()).hex()}"
            caller = Caller(name=key.name, tenant=tenant, models=key.models, max_requests=key.max_requests)
            callers |= dict.fromkeys(key.digests, caller)
        self.callers = callers
        self.is_ok = True
        logger.info("keys_file %s is in use, with %d %s.", self.path, len(keys), "name" if len(keys) == 1 else "names")


def _read_environment() -> Callers:
    keys = filter(None, map(str.strip, os.environ.get("MUNTIN_API_KEYS", "").split(",")))
    digests = [digest_of(os.fsencode(key)) for key in keys]
    return {
        digest: Caller(name=f"{ENVIRONMENT_PREFIX}{position}", tenant=digest.hex())
        for position, digest in enumerate(digests, start=1)
    }
