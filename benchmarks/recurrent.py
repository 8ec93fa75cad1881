"""The speed of a model with recurrent layers on a CPU, by default one of random weights in the shape of Qwen3.5-0.8B.

It reports one stream's decode speed as a share of the limit that the memory's bandwidth sets, in a bare engine and
through `muntin serve`. It also gives a layer's time early and late in a request, and the delta rule's share of prefill.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean, median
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


def _report_decode(where: str, step_seconds: Callable[[], float], step_bytes: float, rounds: int) -> None:
    """Set each round against the bandwidth just before and after it, since a shared host's can halve within seconds."""
    bandwidths = [Machine.measure().bandwidth]
    rates = []
    shares = []
    for _ in range(rounds):
        rates.append(1 / step_seconds())
        bandwidths.append(Machine.measure().bandwidth)
        shares.append(rates[-1] * step_bytes / mean(bandwidths[-2:]))
    print(
        f"One stream decodes {median(rates):.1f} tokens/s {where}. That is {median(shares):.0%} of the limit "
        f"({min(shares):.0%} to {max(shares):.0%}), "
        f"with a bandwidth of {min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f} GB/s.",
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


def _served_step_seconds(port: int) -> float:
    """Return a reply's mean time from one token to the next, as a client sees it."""
    reply = complete(f"http://127.0.0.1:{port}", "m", tokens(SOLO.prompt), SOLO.reply)
    return sum(reply.gaps) / (reply.reply_tokens - 1)


def _touch_states(engine: Engine) -> None:
    """Make the system provide the state pool's memory now. Else whichever step first writes a slot would pay."""
    *_, states = engine.runner.storage.pools.values()
    for slot in range(states.pages):
        states.page(slot).zero_()


def _report(folder: Path, rounds: int, serves: bool) -> None:
    model = describe(folder)
    _prefill, *steps = ideal_steps(model, SOLO)
    step_bytes = total(work for step in steps for work in step).moved_bytes / len(steps)
    print(f"A decode step must move {step_bytes / 1e9:.2f} GB.", flush=True)

    with closing(start(str(folder))) as engine:
        _touch_states(engine)
        _report_decode(
            "in a bare engine",
            lambda: _decode_seconds(engine, tokens(SOLO.prompt), SOLO.reply - 1).total(),
            step_bytes,
            rounds,
        )
        _report_positions(engine, model, rounds)
        _report_prefill(engine, rounds)
    if serves:
        args = {"models": [{"name": "m", "model": str(folder), "pinned": True}]}
        with launched(Path(__file__).parents[1], args) as server:
            _report_decode("through `muntin serve`", partial(_served_step_seconds, server.port), step_bytes, rounds)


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
