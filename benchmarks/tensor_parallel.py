"""Measures the speed-up of tensor-parallel size 2 on two CPU devices over size 1 on one of them."""

import argparse
from collections import defaultdict
from statistics import median

import psutil

from benchmarks.client import SMOLLM, call, tokens
from benchmarks.engine import prefill_seconds, start, step_seconds
from benchmarks.server import URL, serving
from benchmarks.speed import Server, measure
from benchmarks.workloads import STANDARD
from workers.cpu_info import usable_cores
from workers.spec import Seat

Rates = dict[tuple[str, int], list[float]]
"""Tokens a second, by workload and tensor-parallel size."""


def _in_engines() -> Rates:
    """Each device is one core."""
    seats = tuple(Seat(threads=1, cores=(core,)) for core in usable_cores()[:2])
    engines = {tp_size: start(SMOLLM, seats=seats[:tp_size]) for tp_size in (2, 1)}
    prompts = [tokens(128) for _ in range(16)]
    rates = defaultdict(list)
    for tp_size, engine in list(engines.items()) * 3:
        rates["solo", tp_size].append(1 / step_seconds(engine, prompts[:1]))
        rates["batch", tp_size].append(16 / step_seconds(engine, prompts, steps=12))
        rates["prefill", tp_size].append(512 / prefill_seconds(engine, 512))
    return rates


def _through_http() -> Rates:
    """Each device is half of the cores."""
    models = [{"name": str(tp_size), "model": SMOLLM, "tensor_parallel_size": tp_size} for tp_size in (1, 2)]
    workloads = {name: STANDARD[name] for name in ("solo", "prefill")}
    rates = defaultdict(list)
    with serving({"cpu_devices": 2, "models": models}):
        for tp_size in (1, 2) * 2:  # each evicts the other
            call(f"{URL}/v1/models/load", model=str(tp_size))
            _wait_for_new_spares()
            for result in measure([Server("", URL, str(tp_size))], workloads, rounds=1):
                prefill = result.workload == "prefill"
                rate = result.prompt_tokens_per_second if prefill else result.reply_tokens_per_second
                rates[result.workload, tp_size].append(rate)
    return rates


def _wait_for_new_spares() -> None:
    for _ in range(15):
        if sum(psutil.cpu_percent(interval=2, percpu=True)) < 50:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", action="store_true", help="through a server, whose processes share the ranks' cores")
    rates = _through_http() if parser.parse_args().http else _in_engines()
    for name in dict.fromkeys(name for name, _ in rates):
        one_rank = median(rates[name, 1])
        two_ranks = median(rates[name, 2])
        print(f"{name}: {one_rank:.0f} tokens/s on one rank, {two_ranks:.0f} on two: {two_ranks / one_rank:.2f}x")


if __name__ == "__main__":
    main()
