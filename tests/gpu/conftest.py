import sys
import warnings

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        _hasten(interpreter, monkeypatch)
        _teach_bfloat16(interpreter, monkeypatch)
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"triton|numpy")  # about padding rows


def _hasten(interpreter, monkeypatch):
    """Patch Triton's language once per launch. The interpreter does it anew at each call within a kernel."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _teach_bfloat16(interpreter, monkeypatch):
    """Fix bfloat16. The interpreter holds and multiplies it as integers, and truncates where a GPU rounds."""
    builder = interpreter.InterpreterBuilder
    handle = interpreter.TensorHandle
    tl = interpreter.tl
    cast = builder.cast_impl
    dot = builder.create_dot

    def widened(value):
        is_narrow = value.dtype.scalar == tl.bfloat16
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_narrow else value

    def rounding_cast(self, value, target):
        if target.scalar == tl.bfloat16:
            rounded = torch.from_numpy(widened(value).data.copy()).bfloat16()
            return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, widened(value), target)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
