"""The engine: schedule a step, run the model on every rank, sample, and commit. Start reading at `core`."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Provide `Engine` on first use, so that the scheduler can be imported without torch."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from workers.engine.core import Engine

    return Engine
