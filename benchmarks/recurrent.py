"""The speed of a model with recurrent layers on a CPU, by default one of random weights in the shape of Qwen3.5-0.8B.

It reports one stream's decode speed as a share of the limit that the memory's bandwidth sets, in a bare engine and
through `muntin serve`. It also gives a layer's time early and late in a request, and the delta rule's share of prefill.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from uuid import uuid4

from benchmarks.breakdown import run_on_engine, seconds_by_part
from benchmarks.client import complete, tokens
from benchmarks.engine import start
from benchmarks.launched import launched
from benchmarks.limits import MemoryProbe, Rates, ideal_steps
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
READS = 8
"""Reads of 1 GiB between two replies, at each prefetch distance."""
TURNS_PER_ROUND = 8


def _decode_seconds(engine: Engine, prompt: list[int], steps: int) -> Counter[str]:
    """Return the time of a mean decode step after `prompt`, by part."""
    engine.scheduler.add(Request(uuid4().hex, prompt, 1 + steps))
    while not engine.step():
        pass
    seconds = seconds_by_part(engine, lambda: engine.generate([]))
    return Counter({part: spent / steps for part, spent in seconds.items()})


def _report_decode(
    where: str,
    step_seconds: Callable[[], float],
    step_bytes: float,
    turns: int,
    alone: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Let short replies and bare reads take turns, since a shared host's bandwidth can halve within seconds."""
    probe = MemoryProbe()

    def bandwidth() -> Rates:
        with alone():
            return probe.measure(READS)

    bandwidths = [bandwidth()]
    rates = []
    for _ in range(turns):
        rates.append(1 / step_seconds())
        bandwidths.append(bandwidth())
    around = list(zip(rates, pairwise(bandwidths), strict=True))
    shares = [rate * step_bytes / mean(each.sustained for each in reads) for rate, reads in around]
    of_best = [rate * step_bytes / max(each.best for each in reads) for rate, reads in around]
    sustained = [each.sustained / 1e9 for each in bandwidths]
    print(
        f"One stream decodes {median(rates):.1f} tokens/s {where}, "
        f"at {min(sustained):.0f} to {max(sustained):.0f} GB/s. "
        f"That is {median(shares):.0%} of the limit ({min(shares):.0%} to {max(shares):.0%}), "
        f"or {median(of_best):.0%} by the fastest single read before or after each reply.",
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
    reply = complete(f"http://127.0.0.1:{port}", "m", tokens(SOLO.prompt), 1 + STEPS)
    return sum(reply.gaps) / (reply.reply_tokens - 1)


def _touch_states(engine: Engine) -> None:
    """Make the system provide the state pool's memory now. Else whichever step first writes a slot would pay."""
    *_, states = engine.runner.storage.pools.values()
    for slot in range(states.pages):
        states.page(slot).zero_()


def _report(folder: Path, rounds: int, serves: bool) -> None:
    model = describe(folder)
    _prefill, *steps = ideal_steps(model, SOLO)
    steps = steps[:STEPS]
    step_bytes = total(work for step in steps for work in step).moved_bytes / len(steps)
    turns = TURNS_PER_ROUND * rounds
    print(f"A decode step must move {step_bytes / 1e9:.2f} GB.", flush=True)

    with closing(start(str(folder))) as engine:
        _touch_states(engine)
        _report_decode(
            "in a bare engine",
            lambda: _decode_seconds(engine, tokens(SOLO.prompt), STEPS).total(),
            step_bytes,
            turns,
        )
        _report_positions(engine, model, rounds)
        _report_prefill(engine, rounds)
    if serves:
        args = {"models": [{"name": "m", "model": str(folder), "pinned": True}]}
        with launched(Path(__file__).parents[1], args) as server:
            served = partial(_served_step_seconds, server.port)
            _report_decode("through `muntin serve`", served, step_bytes, turns, alone=server.paused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the model; one that is already there is used")
    parser.add_argument("--rounds", type=int, default=5, help="figures are medians of this many, or of 8 replies each")
    parser.add_argument("--no-http", action="store_true", help="leave out `muntin serve`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        if not (folder / "config.json").exists():
            write_random_qwen3_5(folder)
        _report(folder, options.rounds, serves=not options.no_http)


if __name__ == "__main__":
    main()
