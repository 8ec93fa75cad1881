"""Two models on one device take turns at a working set of 70% of its cache: elastic caches against fixed halves.

The busy model gets its prompts one after another, round and round. The other streams short replies meanwhile, so that
both the cache that grows and the one that shrinks have tokens on their way. With `--tie`, both are busy at once.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle, pairwise

from benchmarks.client import SMOLLM, Timing, call, complete
from benchmarks.server import SPARE_SECONDS, URL, serving

MODELS = ("a", "b")
PROMPT_TOKENS = 513
REPLY_TOKENS = 8
WORKING_SET = 0.7
RESIZE_SECONDS = 2.0
"""A gap counts as beside a resize if it lies within this many seconds before that resize's event."""


@dataclass
class Run:
    replies: dict[tuple[str, int], set[str]] = field(default_factory=dict)  # each prompt's different texts
    timings: list[Timing] = field(default_factory=list)


def _cache_tokens(model: str) -> int:
    return int(call(f"{URL}/v1/cache/status?model={model}")["geometry"]["num_tokens"])


def _resizes() -> list[dict]:
    return [event for event in call(f"{URL}/v1/cluster")["events"] if event["kind"] == "rebalanced"]


def _stream_until(deadline: float, model: str, run: Run) -> None:
    while time.perf_counter() < deadline:
        timing = complete(URL, model, [300, 301, 302], 32)
        run.timings.append(timing)
        run.replies.setdefault((model, -1), set()).add(timing.text)


def _take_turn(model: str, prompts: list[list[int]], seconds: float, run: Run) -> None:
    """Print when the model's last whole round of prompts first had over 90% of its tokens cached."""
    start = time.perf_counter()
    timings = []
    for index in cycle(range(len(prompts))):
        if time.perf_counter() > start + seconds:
            break
        timings.append(complete(URL, model, prompts[index], REPLY_TOKENS))
        run.replies.setdefault((model, index), set()).add(timings[-1].text)
    run.timings += timings

    def share(some: list[Timing]) -> float:
        return sum(each.cached_tokens for each in some) / sum(each.prompt_tokens for each in some)

    rounds = [timings[end - len(prompts) : end] for end in range(len(prompts), len(timings) + 1)]
    warm = next((f"after {each[-1].chunks[-1] - start:.0f} s" for each in rounds if share(each) > 0.9), "never")
    late = share([each for each in timings if each.sent > start + 60])
    print(f"  {model}: a round is over 90% cached {warm}; {late:.1%} from 60 s on; {len(timings)} requests")


def _report_gaps(run: Run) -> None:
    offset = time.time() - time.perf_counter()
    events = _resizes()
    ends = [event["time"] - offset for event in events]
    gaps = [gap for timing in run.timings for gap in pairwise(timing.chunks)]
    beside = [(a, b) for a, b in gaps if any(a < end and b > end - RESIZE_SECONDS for end in ends)]
    longest, longest_beside = (max((1000 * (b - a) for a, b in some), default=0) for some in (gaps, beside))
    print(f"  longest gap {longest:.0f} ms of {len(gaps)}; {longest_beside:.0f} ms of {len(beside)} beside a resize")
    for event in events:
        print(f"  {event['model']}: {event['message']}")


def _load(halves: bool) -> dict[str, list[list[int]]]:
    """Load both models, and return each one's working set."""
    for model in MODELS:
        call(f"{URL}/v1/models/load", model=model)
    total = sum(map(_cache_tokens, MODELS))
    for model in sorted(MODELS, key=_cache_tokens, reverse=True) if halves else ():
        call(f"{URL}/v1/cache/rebuild", model=model, num_tokens=total // 32 * 16)
    count = int(WORKING_SET * total / (PROMPT_TOKENS - 1))
    print(f"{'fixed halves' if halves else 'elastic'}: {total:,} tokens in all, and {count} prompts for each model")
    luck = random.Random(0)
    return {model: [luck.choices(range(300, 30_000), k=PROMPT_TOKENS) for _ in range(count)] for model in MODELS}


def _tie(args: dict, seconds: float) -> None:
    """Send both models prompts of their working sets at random, with random pauses, and print their resizes."""

    def send(model: str) -> int:
        luck = random.Random(model)
        requests = 0
        while time.time() < start + seconds:
            complete(URL, model, luck.choice(prompts[model]), 1)
            time.sleep(luck.expovariate(4))
            requests += 1
        return requests

    with serving(args), ThreadPoolExecutor(len(MODELS)) as pool:
        prompts = _load(halves=False)
        time.sleep(SPARE_SECONDS)
        start = time.time()
        print(f"  requests: {list(pool.map(send, MODELS))}")
        for event in _resizes():
            print(f"  at {event['time'] - start:.0f} s, {event['model']}: {event['message']}")


def _measure(args: dict, options: argparse.Namespace, halves: bool) -> Run:
    run = Run()
    with serving(args), ThreadPoolExecutor(1) as pool:
        prompts = _load(halves)
        time.sleep(SPARE_SECONDS)
        for turn in range(len(MODELS) if halves else options.turns):
            busy, other = MODELS[turn % 2], MODELS[1 - turn % 2]
            streaming = pool.submit(_stream_until, time.perf_counter() + options.seconds, other, run)
            _take_turn(busy, prompts[busy], options.seconds, run)
            streaming.result()
        _report_gaps(run)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="1400MiB", help="the device's size")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=75, help="of each turn, and above 60")
    parser.add_argument("--tie", type=float, metavar="SECONDS", help="keep both models busy for this long instead")
    options = parser.parse_args()
    models = [{"name": name, "model": SMOLLM, "max_model_len": 1024} for name in MODELS]
    args = {"cpu_device_memory": options.memory, "models": models}
    if options.tie:
        _tie(args, options.tie)
        return
    elastic, fixed = (_measure(args, options, halves) for halves in (False, True))
    changed = sum(len(texts | fixed.replies.get(key, set())) > 1 for key, texts in elastic.replies.items())
    print(f"{changed} of {len(elastic.replies)} prompts had more than one reply, over both runs")


if __name__ == "__main__":
    main()
