"""What models cost while nobody uses them.

python -m benchmarks.idle before=../old after=.

Many tiny unpinned models have SmolLM2's tokenizer, and the one device holds only one of them. Some are used in turn, so
that each is evicted by the next. One stays loaded.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.comparison import Figure, by_role, compare, comparison_parser
from benchmarks.connection import Response, ask_once, encode
from benchmarks.launched import LaunchedServer, launched
from benchmarks.tiny import write_tiny

DEVICE_MEMORY = "128MiB"
SCRAPES = 11
TIMED_USES = 3


def _ask(server: LaunchedServer, path: str, body: dict | None = None) -> Response:
    return uvloop.run(ask_once(server.port, encode(path, body)))


def _use(server: LaunchedServer, model: Path) -> float:
    body = {"model": model.name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}
    return _ask(server, "/v1/chat/completions", body).seconds


def _median_use(server: LaunchedServer, models: list[Path]) -> float:
    """Time each model's use alone, once a spare worker is warm."""
    seconds = []
    for model in models:
        server.settle()
        seconds.append(_use(server, model))
    return median(seconds)


def _measure(options: argparse.Namespace, models: list[Path], source: Path) -> Iterator[Figure]:
    entries = [{"model": str(model), "name": model.name, "device": "cpu"} for model in models]
    # Elastic caches would shrink until several models fit.
    args = {"models": entries, "cpu_devices": 1, "cpu_device_memory": DEVICE_MEMORY, "elastic_cache": False}
    with launched(source, args) as server:
        yield "before any use: PSS, MB", server.pss_bytes().total() / 1e6
        used = models[: options.evicted + 1]
        for model in used:
            _use(server, model)
        server.settle()
        loaded = [
            model["name"] for model in json.loads(_ask(server, "/v1/cluster").body)["models"] if model["replicas"]
        ]
        assert loaded == [used[-1].name], f"each model must evict the last, but these are loaded: {loaded}"

        cpu_before = server.cpu_seconds()
        time.sleep(options.seconds)
        yield from by_role("idle: % of a core", server.cpu_seconds() - cpu_before, scale=100 / options.seconds)
        yield from by_role("idle: PSS, MB", server.pss_bytes(), scale=1e-6)
        yield "idle: processes", len(server.processes())

        scrapes = []
        for _ in range(SCRAPES):
            time.sleep(1)  # Scrapes in quick succession might share one answer.
            scrapes.append(_ask(server, "/metrics").seconds)
        yield "/metrics: median, ms", 1000 * median(scrapes)
        yield "/metrics: slowest, ms", 1000 * max(scrapes)
        yield "a model's first use, s", _median_use(server, models[-TIMED_USES:])
        yield "an evicted model's next use, s", _median_use(server, used[:TIMED_USES])


def main() -> None:
    parser = comparison_parser(__doc__, rounds=1)
    parser.add_argument("--models", type=int, default=100, help="how many are configured")
    parser.add_argument("--evicted", type=int, default=20, help="how many are used and then evicted")
    parser.add_argument("--seconds", type=float, default=20, help="over which idle CPU is measured")
    options = parser.parse_args()
    if options.models <= options.evicted + TIMED_USES:
        parser.error(f"--models must exceed --evicted by more than {TIMED_USES}")
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny(Path(folder, "tiny"))
        models = [Path(folder, f"model-{index}") for index in range(options.models)]
        for model in models:
            shutil.copytree(tiny, model, copy_function=os.link)
        compare(options, partial(_measure, options, models))


if __name__ == "__main__":
    main()
