"""Triton's cache of compiled kernels, made to survive damaged files and a folder that cannot be written."""

import json
import logging
import os
import tempfile
from functools import cache
from pathlib import Path

from triton import knobs
from triton.runtime.cache import CacheManager

from workers.kernels.disk_cache import CheckedFolder, cache_root

logger = logging.getLogger("muntin")


def install() -> None:
    """Have Triton use this cache, unless the operator has chosen another."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_root() / "triton"))
    os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__name__}:{CheckedTritonCache.__name__}")


class CheckedTritonCache(CacheManager):
    """The files of one compilation. Triton reads them by path, so any that cannot be kept go to a temporary folder."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        root = knobs.cache.dump_dir if dump else knobs.cache.override_dir if override else knobs.cache.dir
        self._folder = CheckedFolder(Path(root, key))
        self._is_edited_by_hand = override

    def get_file(self, filename: str) -> str | None:
        path = self._folder.path / filename
        usable = path.exists() if self._is_edited_by_hand else self._folder.read(filename) is not None
        return str(path) if usable else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        contents = data if isinstance(data, bytes) else str(data).encode()
        folder = self._folder
        try:
            folder.write(filename, contents)
        except OSError:
            folder = CheckedFolder(Path(_stand_in_for(folder.path.parent).name, folder.path.name))
            folder.write(filename, contents)
        return str(folder.path / filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return the paths of a kernel's files by their names, or None unless all of them are whole."""
        if (index := self._folder.read(f"{filename}.group")) is None:
            return None
        names = json.loads(index)
        paths = {name: path for name in names if (path := self.get_file(name))}
        return paths if len(paths) == len(names) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.put(json.dumps(list(group)), f"{filename}.group")


@cache
def _stand_in_for(root: Path) -> "tempfile.TemporaryDirectory[str]":
    logger.warning("%s cannot be written, so every load will compile its kernels again.", root)
    return tempfile.TemporaryDirectory(prefix="muntin-triton-")
