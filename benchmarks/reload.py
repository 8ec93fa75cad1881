"""Measures the time from a request for an unloaded model to its first token, and the memory of two replicas.

With `--peer`, it also times another server from its start to its first token, with nothing else running.
"""

import argparse
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

from benchmarks.client import call, complete, tokens
from benchmarks.server import SPARE_SECONDS, without_speculation
from benchmarks.started import started

NAME = "model"
DECODED_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weight-cache", default="on", help="on, off or a size")
    parser.add_argument("--prompt", type=int, nargs="+", default=[8, 32], help="its lengths in tokens, taken in turn")
    parser.add_argument("--rounds", type=int, default=5, help="for each length; 0 measures only the memory")
    parser.add_argument("--idle", type=float, default=0, help="the seconds between an unload and the next request")
    parser.add_argument("--no-replicas", action="store_true", help="leave out the memory of two replicas")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--peer", help="the command of a server that listens at 127.0.0.1 on --port")
    options = parser.parse_args()
    url = f"http://127.0.0.1:{options.port}"
    if options.rounds:
        time_reloads(options, url)
    if options.peer:
        time_peer(options, url)
    if not options.no_replicas:
        measure_replicas(options, url)


def time_reloads(options: argparse.Namespace, url: str) -> None:
    with muntin(options, url, replicas=1):
        time.sleep(SPARE_SECONDS)
        call(f"{url}/v1/models/load", model=NAME)
        print(f"first load: {last_load(url)}")
        seconds: dict[int, list[float]] = {length: [] for length in options.prompt}
        for length in options.prompt * options.rounds:
            time.sleep(SPARE_SECONDS)
            call(f"{url}/v1/models/unload", model=NAME)
            time.sleep(options.idle)
            seconds[length].append(complete(url, NAME, tokens(length), 1).first_token)
            loaded = complete(url, NAME, tokens(length), 1).first_token
            print(f"{length} tokens: {seconds[length][-1]:.2f} s, and {loaded:.2f} s once loaded; {last_load(url)}")
        for length, each in seconds.items():
            print(f"unloaded to first token, prompt of {length}: {summary(each)}")
        time.sleep(SPARE_SECONDS)
        replies = [complete(url, NAME, tokens(8), DECODED_TOKENS + 1) for _ in range(3)]
        print(f"decoding: {max(DECODED_TOKENS / sum(reply.gaps) for reply in replies):.2f} tokens/s at best of three")


def time_peer(options: argparse.Namespace, url: str) -> None:
    """Time the peer's starts, after one that brings its files into the page cache."""
    ready = []
    first_tokens: dict[int, list[float]] = {length: [] for length in options.prompt}
    with started(options.peer, url):
        complete(url, NAME, tokens(1), 1)
    for length in options.prompt * options.rounds:
        start = time.perf_counter()
        with started(options.peer, url, poll_seconds=0.02):
            ready.append(time.perf_counter() - start)
            first_tokens[length].append(complete(url, NAME, tokens(length), 1).chunks[0] - start)
    print(f"the peer's start: {summary(ready)}")
    for length, each in first_tokens.items():
        print(f"the peer's start to first token, prompt of {length}: {summary(each)}")


def measure_replicas(options: argparse.Namespace, url: str) -> None:
    with muntin(options, url, replicas=2):
        replicas = call(f"{url}/v1/models/load", model=NAME)["replicas"]
        assert len(replicas) == 2, "the machine has no room for two replicas"
        complete(url, NAME, tokens(8), 2)
        total = sum(psutil.Process(pid).memory_full_info().pss for replica in replicas for pid in replica["pids"])
        weights = call(f"{url}/v1/cache/status")["weight_bytes"]
        print(f"two replicas: {total / 1e9:.2f} GB of summed PSS, for {weights / 1e9:.2f} GB of weights")


@contextmanager
def muntin(options: argparse.Namespace, url: str, replicas: int) -> Iterator[None]:
    model = {"name": NAME, "model": options.model, "replicas": replicas}
    args = {"weight_cache": options.weight_cache, "cpu_devices": replicas, "models": [model]}
    config = {
        "applications": [{"name": "muntin", "import_path": "cluster.app:build", "args": without_speculation(args)}]
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        program = Path(sys.executable).with_name("muntin")
        with started(shlex.join([str(program), "serve", str(file), "--port", str(options.port)]), url):
            yield


def last_load(url: str) -> str:
    (replica,) = call(f"{url}/v1/cache/status")["replicas"]
    return "the load took {load_seconds:.2f} s (weight cache {weight_cache})".format(**replica)


def summary(seconds: list[float]) -> str:
    return f"{min(seconds):.2f} to {max(seconds):.2f} s, median {statistics.median(seconds):.2f} s"


if __name__ == "__main__":
    main()
