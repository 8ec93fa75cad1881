"""A step of eight streams at positions 300 and 2,000, through only the window or only the full layers of GPT-Neo."""

from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks.client import GPT_NEO, tokens
from benchmarks.engine import start, step_seconds
from workers.model.description import ModelDescription


def _only(windowed: bool, model: ModelDescription) -> ModelDescription:
    return replace(model, layers=tuple(layer for layer in model.layers if bool(layer.attention.window) == windowed))


def main() -> None:
    for kind in ("window", "full"):
        engine = start(GPT_NEO, partial(_only, kind == "window"))
        batches = [[tokens(position - 20) for _ in range(8)] for position in (300, 2000)]
        rounds = [[step_seconds(engine, prompts, steps=20) for prompts in batches] for _ in range(5)]
        early, late = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
        print(f"{kind} layers: {early:.1f} ms at 300 and {late:.1f} ms at 2,000")
        engine.close()


if __name__ == "__main__":
    main()
