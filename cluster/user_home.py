"""Expands `~` in the configuration to the operator's home, even where Ray runs with a home of its own."""

import os

VARIABLE = "MUNTIN_USER_HOME"


def expand_home(path: str) -> str:
    if (home := os.environ.get(VARIABLE)) and (path == "~" or path.startswith("~/")):
        return home + path[1:]
    return os.path.expanduser(path)
