"""Gives the server the keys of `muntin serve --api-key`. No function here shows a key."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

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


def curl_option(flag_key: str | None, private_folder: Path, has_keys_file: bool) -> str:
    """Return the option by which `curl` sends a key, if the server needs one.

    A key that came as a flag is in no variable of the user's shell, so `curl` reads it from a file.
    """
    if flag_key:
        header = private_folder / "authorization"
        header.touch(mode=0o600)
        header.write_text(f"Authorization: Bearer {flag_key}\n")
        return f" -H {shlex.quote(f'@{header}')}"
    if os.environ.get(VARIABLE):
        return ' -H "Authorization: Bearer ${MUNTIN_API_KEYS%%,*}"'
    return ' -H "Authorization: Bearer ${KEY:?set KEY to a key of the keys_file}"' if has_keys_file else ""
