"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import config

Compiled = Callable[..., Any]

# No "nnan" or "ninf": masks are minus infinity, and an overflow must stay visible.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def kernel(function: Compiled) -> Compiled:
    """Compile a function that only other kernels call."""
    compiled: Compiled = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


def entry(function: Compiled) -> Compiled:
    """Compile a function that Python calls. It runs without the GIL, and is cached on disk with all that it calls."""
    former = config.CACHE_DIR
    config.CACHE_DIR = str(_cache_folder())
    try:
        compiled: Compiled = numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no folder can be written
        compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = former
    return compiled


def _cache_folder() -> Path:
    """Return the folder for compiled code.

    numba notices changes only to an entry's own file, so the folder is named after a hash of all the sources.
    """
    here = Path(__file__).parent
    sources = b"".join(file.read_bytes() for file in sorted([*here.glob("*.py"), here.parent / "noise.py"]))
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "muntin" / "kernels" / hashlib.sha256(sources).hexdigest()[:16]
