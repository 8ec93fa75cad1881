"""Compares the expert cache's replacement rule with LRU and with the optimum: `python -m benchmarks.expert_traces`.

Each figure is the share of all uses, in prefill and decoding alike, that miss. A use is one expert in one step.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from math import ceil, inf

import numpy as np

from benchmarks.routing_traces import RoutedStep, drifting_trace, record_choices, trained_trace
from workers.kernels.slot_table import STREAMING_CHOICES, ExpertTable

SHARES = (0.1, 0.25, 0.5, 0.75)
"""Of all experts, that have a slot."""


def muntin_misses(trace: Sequence[RoutedStep], slots: int) -> int:
    layers, experts = trace[0].counts.shape
    top_k = trace[0].counts[0].sum() // trace[0].rows
    table = ExpertTable(layers, experts, slots, streaming_rows=ceil(STREAMING_CHOICES * experts / top_k))
    return sum(len(table.claim(layer, counts[layer], rows)[0]) for counts, rows in trace for layer in range(layers))


def lru_misses(trace: Sequence[RoutedStep], slots: int) -> int:
    """A layer's hits are renewed before its misses evict anything."""
    held = OrderedDict[int, None]()
    misses = 0
    for wanted in _layers(trace):
        for expert in sorted(wanted, key=lambda expert: expert not in held):
            misses += expert not in held
            held[expert] = None
            held.move_to_end(expert)
        while len(held) > slots:
            held.popitem(last=False)
    return misses


def optimal_misses(trace: Sequence[RoutedStep], slots: int) -> int:
    """Follow Belady's rule: evict the expert whose next use lies furthest ahead."""
    layers = list(_layers(trace))
    next_use: dict[int, float] = {}
    next_uses = []
    for moment in reversed(range(len(layers))):
        next_uses.append({expert: next_use.get(expert, inf) for expert in layers[moment]})
        next_use |= dict.fromkeys(layers[moment], moment)
    held: dict[int, float] = {}
    furthest: list[tuple[float, int]] = []
    misses = 0
    for wanted in reversed(next_uses):
        misses += len(wanted) - sum(held.pop(expert, None) is not None for expert in wanted)
        while len(held) + len(wanted) > slots:
            negated, expert = heapq.heappop(furthest)
            if held.get(expert) == -negated:
                del held[expert]
        held |= wanted
        for expert, use in wanted.items():
            heapq.heappush(furthest, (-use, expert))
    return misses


def traces() -> Iterator[tuple[str, list[RoutedStep]]]:
    choices, experts = record_choices(tokens=1024)
    yield "trained, 1 request", trained_trace(choices, experts, prompt_rows=640, requests=1)
    yield "trained, 4 requests", trained_trace(choices, experts, prompt_rows=640, requests=4)
    yield "made up", drifting_trace(24, 128, 8, steps=1000, seed=1, prompt_rows=4096)
    yield "made up, 4 requests", drifting_trace(24, 128, 8, steps=1000, seed=2, prompt_rows=4096, requests=4)
    yield "made up, sticky", drifting_trace(24, 128, 8, steps=1000, seed=3, prompt_rows=4096, stickiness=0.9)
    yield "made up, very skewed", drifting_trace(24, 128, 8, steps=1000, seed=4, prompt_rows=4096, skew=2.0)


def main() -> None:
    print("| Trace | Slots | Muntin | LRU | Optimum |\n|---|---|---|---|---|")
    for name, trace in traces():
        uses = sum(np.count_nonzero(step.counts) for step in trace)
        for share in SHARES:
            slots = int(share * trace[0].counts.size)
            rates = [f"{rule(trace, slots) / uses:.1%}" for rule in (muntin_misses, lru_misses, optimal_misses)]
            print(f"| {name} | {share:.0%} | {' | '.join(rates)} |", flush=True)


def _layers(trace: Sequence[RoutedStep]) -> Iterator[list[int]]:
    """Yield the experts that each layer of each step needs."""
    for counts, _ in trace:
        for layer, chosen in enumerate(counts):
            yield (layer * len(chosen) + np.flatnonzero(chosen)).tolist()


if __name__ == "__main__":
    main()
