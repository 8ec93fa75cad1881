"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from workers.kernels.disk_cache import CheckedFolder, cache_root

logger = logging.getLogger("muntin")

Compiled = Callable[..., Any]

# No "nnan" or "ninf": masks are minus infinity, and an overflow must stay visible.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}

_ADDRESSED: list[object] = []
"""Keeps alive the code whose addresses have been given out."""


def kernel(function: Compiled) -> Compiled:
    """Compile a function that only other kernels call."""
    compiled: Compiled = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


def entry(function: Compiled) -> Compiled:
    """Compile a function that Python calls. It runs without the GIL, and is cached on disk with all that it calls."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    compiled._cache = _EntryCache(function)
    return cast(Compiled, compiled)


def compile_to_address(function: Compiled, *arguments: numba.types.Type) -> int:
    """Compile a function that kernels call through its address, and that has no result. It is cached on disk."""
    options = _OPTIONS | {"no_cfunc_wrapper": False}
    compiled: Any = CFunc(function, (arguments, numba.types.void), locals={}, options=options)
    compiled._cache = _EntryCache(function)
    compiled.compile()
    _ADDRESSED.append(compiled)
    return int(compiled.address)


class _EntryCache(NullCache):
    """Keeps each signature of an entry in a file of its own.

    numba's own cache will not do. It notices changes only to an entry's own source file, it fails on a damaged file or
    a full disk, and two processes that add to its index at once can swap their code.
    """

    def __init__(self, function: Compiled) -> None:
        self._name = function.__name__
        self._module = function.__module__
        self._folder = CheckedFolder(cache_root() / "kernels" / _hash_of_sources())

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        contents = self._folder.read(self._file_name(signature, context.codegen()))
        return None if contents is None else CompileResult._rebuild(context, *pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "code that holds this process's addresses cannot be kept"
        try:
            self._folder.write(self._file_name(signature, result.codegen), serialize.dumps(result._reduce()))
        except OSError as error:
            logger.warning("The kernel %s cannot be kept, so every load will compile it: %s", self._name, error)

    def _file_name(self, signature: Any, codegen: Any) -> str:
        """Name the file after all that its code depends on, apart from the sources."""
        versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        key = repr((self._module, str(signature), codegen.magic_tuple(), versions))
        return f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


@cache
def _hash_of_sources() -> str:
    here = Path(__file__).parent
    model = here.parents[1] / "model"
    files = [*here.glob("*.py"), here.parent / "noise.py", model / "quantisation.py", model / "sharding.py"]
    sources = b"".join(file.read_bytes() for file in sorted(files))
    return hashlib.sha256(sources).hexdigest()[:16]
