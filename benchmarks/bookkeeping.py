"""The scheduler's and the cache's time per step, with 64 running requests on a hybrid model and both pools full."""

import time
from itertools import count
from statistics import fmean, median

from benchmarks.client import tokens
from kvcache.cache import HybridKVCache
from kvcache.sizing import Defaults, Sizing, solve
from tests.support.simulation import cost_of
from workers.engine.scheduler import Scheduler
from workers.messages import Request

RUNNING = 64
PROMPT = 1000
STEPS = 2000


class Load:
    """Requests of 1,000 tokens in and 200 to 400 out; each that ends is replaced."""

    def __init__(self, cached_tokens: int) -> None:
        sizing = Sizing(2048, RUNNING, 512, num_tokens=(cached_tokens + RUNNING * (PROMPT + 200)) // 16 * 16)
        self.scheduler = Scheduler(HybridKVCache(solve(sizing, cost_of(16, 128, 1, 1), 1 << 40, Defaults(1, 1))))
        self._ids = count()
        while self.scheduler.cache.usage()[0].free > RUNNING:
            self.step()

    def step(self) -> float:
        scheduler = self.scheduler
        missing = RUNNING - len(scheduler.running) - len(scheduler.waiting)
        arrivals = [Request(str(i := next(self._ids)), tokens(PROMPT), 200 + i * 37 % 200) for _ in range(missing)]
        start = time.perf_counter()
        for request in arrivals:
            scheduler.add(request)
        step = scheduler.schedule()
        scheduler.advance(step)
        scheduler.commit(step, [(7, None)] * len(step.sampled_requests))
        return time.perf_counter() - start


def main() -> None:
    loads = [Load(100_000), Load(1_000_000)]
    rounds = [[load.step() for load in loads] for _ in range(STEPS)]  # in turn, so that noise hits both alike
    for load, seconds in zip(loads, zip(*rounds, strict=True), strict=True):
        cached = load.scheduler.cache.usage()[0].cached * 16
        print(f"{cached:9,} cached tokens: mean {1000 * fmean(seconds):.3f} ms, median {1000 * median(seconds):.3f} ms")


if __name__ == "__main__":
    main()
