"""The speed of a model with recurrent layers on a CPU, by default one of random weights in the shape of Qwen3.5-0.8B.

It reports one stream's decode speed as a share of the limit that the memory's bandwidth sets, in a bare engine and
through `muntin serve`. It also gives a layer's time early and late in a request, and the delta rule's share of prefill.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median
from uuid import uuid4

from benchmarks.breakdown import run_on_engine, seconds_by_part
from benchmarks.client import complete, tokens
from benchmarks.engine import start
from benchmarks.launched import launched
from benchmarks.limits import Machine, ideal_steps
from benchmarks.random_qwen3_5 import write_random_qwen3_5
from benchmarks.roofline import total
from benchmarks.workloads import STANDARD
from workers.engine import Engine
from workers.messages import Request
from workers.model.description import ModelDescription
from workers.model.folder import describe

SOLO = STANDARD["solo"]
PREFILL = STANDARD["prefill"]
POSITIONS = (100, 8000)
STEPS = 32
"""Decode steps that are timed around each position. They pass two ends of pages, where a reply leaves a snapshot."""


def _decode_seconds(engine: Engine, prompt: list[int], steps: int) -> Counter[str]:
    """Return the time of a mean decode step after `prompt`, by part."""
    engine.scheduler.add(Request(uuid4().hex, prompt, 1 + steps))
    while not engine.step():
        pass
    seconds = seconds_by_part(engine, lambda: engine.generate([]))
    return Counter({part: spent / steps for part, spent in seconds.items()})


def _report_decode(label: str, step_seconds: list[float], limit: float) -> None:
    rates = sorted(1 / seconds for seconds in step_seconds)
    print(
        f"One stream decodes {median(rates):.1f} tokens/s {label}, which is {median(rates) / limit:.0%} of the limit "
        f"(from {rates[0] / limit:.0%} to {rates[-1] / limit:.0%}).",
        flush=True,
    )


def _report_positions(engine: Engine, model: ModelDescription, rounds: int) -> None:
    """The positions take turns, so that both meet the same noise. After the first round, the prompts are cached."""
    prompts = [tokens(position - STEPS // 2) for position in POSITIONS]
    by_round = [[_decode_seconds(engine, prompt, STEPS) for prompt in prompts] for _ in range(rounds)]
    layers = {"recurrent": len(model.layers) - len(model.attentions), "attention": len(model.attentions)}
    for part, count in layers.items():
        times = (
            f"{1e6 * median(seconds[part] for seconds in timings) / max(1, count):,.0f} µs at position {position:,}"
            for position, timings in zip(POSITIONS, zip(*by_round, strict=True), strict=True)
        )
        print(f"Between its projections, each {part} layer takes {' and '.join(times)}.", flush=True)


def _report_prefill(engine: Engine, rounds: int) -> None:
    timings = [seconds_by_part(engine, partial(run_on_engine, engine, PREFILL)) for _ in range(rounds)]
    rate = median(PREFILL.prompt / seconds.total() for seconds in timings)
    share = median(seconds["recurrent"] / seconds.total() for seconds in timings)
    print(
        f"A prompt of {PREFILL.prompt:,} tokens runs at {rate:,.0f} tokens/s. "
        f"The delta rule, with its convolution and norms, takes {share:.1%} of that time.",
        flush=True,
    )


def _served_step_seconds(folder: Path, rounds: int) -> list[float]:
    """Return each reply's mean time from one token to the next, as a client sees it."""
    args = {"models": [{"name": "m", "model": str(folder), "pinned": True}]}
    with launched(Path(__file__).parents[1], args) as server:
        ask = partial(complete, f"http://127.0.0.1:{server.port}", "m")
        _warm_up, *replies = (ask(tokens(SOLO.prompt), SOLO.reply) for _ in range(1 + rounds))
    return [sum(reply.gaps) / (reply.reply_tokens - 1) for reply in replies]


def _report(folder: Path, rounds: int, serves: bool) -> None:
    model = describe(folder)
    _prefill, *steps = ideal_steps(model, SOLO)
    step_bytes = total(work for step in steps for work in step).moved_bytes / len(steps)
    bandwidth = Machine.measure().bandwidth
    limit = bandwidth / step_bytes
    print(f"A step moves {step_bytes / 1e9:.2f} GB, so {bandwidth / 1e9:.1f} GB/s allow {limit:.1f} tokens/s.")

    engine = start(str(folder))
    timings = [_decode_seconds(engine, tokens(SOLO.prompt), SOLO.reply - 1) for _ in range(rounds)]
    _report_decode("in a bare engine", [seconds.total() for seconds in timings], limit)
    _report_positions(engine, model, rounds)
    _report_prefill(engine, rounds)
    engine.close()
    if serves:
        _report_decode("through `muntin serve`", _served_step_seconds(folder, rounds), limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the model; one that is already there is used")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--no-http", action="store_true", help="leave out `muntin serve`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        if not (folder / "config.json").exists():
            write_random_qwen3_5(folder)
        _report(folder, options.rounds, serves=not options.no_http)


if __name__ == "__main__":
    main()
