"""Gives the server the keys of `muntin serve --api-key`. No function here shows a key."""

import os
from collections.abc import Sequence

from cluster.config import ConfigError

VARIABLE = "MUNTIN_API_KEYS"


def add_to_environment(keys: Sequence[str]) -> None:
    """Add `keys` to those that the server's processes will inherit."""
    for key in keys:
        if not key.strip():  # An unset shell variable would otherwise leave the server open.
            raise ConfigError("--api-key is empty")
        if "," in key or not (key.isascii() and key.isprintable()):
            raise ConfigError("--api-key must be printable ASCII without commas; repeat the flag for several keys")
    if keys:
        os.environ[VARIABLE] = ",".join(filter(None, [os.environ.get(VARIABLE), *keys]))
