"""The load generator: throughput and latency of OpenAI-compatible servers.

The workloads take turns, round by round, and so do servers that are already running. An idle server still takes CPU
from the one that is measured, so give `--start` for servers that share a machine: each is then run and measured alone.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from urllib.error import HTTPError

import numpy as np

from benchmarks.client import BadReply, Timing, call, complete, tokens
from benchmarks.started import started
from benchmarks.workloads import STANDARD, Workload

PERCENTILES = (50, 90, 99)
SETTLE_SECONDS = 0.3
"""A server's threads may spin for a moment after its last step."""

WARM_UP_SECONDS = 10
"""A server that has just become ready may still be at work, such as warming spare processes."""

Round = tuple[float, list[Timing]]


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    model: str


@dataclass(frozen=True)
class Result:
    """Rates are the median round's. Latencies are `PERCENTILES` of all rounds, and empty if there was none."""

    workload: str
    server: str
    prompt_tokens_per_second: float
    reply_tokens_per_second: float
    first_token_ms: list[float]
    between_chunks_ms: list[float]
    whole_reply_ms: list[float]


def measure(servers: list[Server], workloads: dict[str, Workload], rounds: int) -> list[Result]:
    for server in servers:
        with _blaming(server.url):
            complete(server.url, server.model, tokens(64), 8)
    taken: defaultdict[tuple[str, str], list[Round]] = defaultdict(list)
    for name, workload in list(workloads.items()) * rounds:
        for server in servers:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            with _blaming(server.url):
                timings = workload.send(partial(complete, server.url, server.model))
            taken[name, server.name].append((time.perf_counter() - start, timings))
    return [_summarise(*names, each) for names, each in taken.items()]


def measure_alone(
    urls: dict[str, str], commands: dict[str, str], model: str | None, workloads: dict[str, Workload], rounds: int
) -> list[Result]:
    """Start, measure and stop each server in turn. The first is measured again at the end, so that drift shows."""
    first, *others = urls
    turns = {name: name for name in urls} | ({f"{first} again": first} if others else {})
    results = []
    for label, name in turns.items():
        with started(commands[name], urls[name]):
            time.sleep(WARM_UP_SECONDS)
            results += measure([_server(label, urls[name], model)], workloads, rounds)
    return sorted(results, key=lambda result: list(workloads).index(result.workload))


def _summarise(workload: str, server: str, rounds: list[Round]) -> Result:
    def percentiles(seconds: list[float]) -> list[float]:
        return (1000 * np.percentile(seconds, PERCENTILES)).tolist() if seconds else []

    requests = [timing for _, timings in rounds for timing in timings]
    return Result(
        workload,
        server,
        median(sum(timing.prompt_tokens for timing in timings) / seconds for seconds, timings in rounds),
        median(sum(timing.reply_tokens for timing in timings) / seconds for seconds, timings in rounds),
        percentiles([timing.first_token for timing in requests]),
        percentiles([gap for timing in requests for gap in timing.gaps]),
        percentiles([timing.whole for timing in requests]),
    )


@contextmanager
def _blaming(url: str) -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')!r}") from None
    except (BadReply, HTTPException, OSError, ValueError) as error:
        raise SystemExit(f"{url} failed: {error}") from None


def _name_and_url(argument: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"(?:([^=/]+)=)?(https?://.+?)(?:/v1)?/?", argument)):
        raise SystemExit(f"{argument!r} is not a URL such as http://127.0.0.1:8000")
    name, url = parts.groups()
    return name or url, url


def _server(name: str, url: str, model: str | None) -> Server:
    with _blaming(url):
        return Server(name, url, model or _first_model(url))


def _first_model(url: str) -> str:
    match call(f"{url}/v1/models"):
        case {"data": [{"id": str(model)}, *_]}:
            return model
    raise BadReply("it lists no model; name one with --model")


def print_table(results: list[Result]) -> None:
    width = max(len("server"), *(len(result.server) for result in results))
    latencies = "".join(f"{title:>21}" for title in ("first token", "between chunks", "whole reply"))
    print(f"{'':{width + 12}}{'tokens/s':>16}{latencies}")
    print(f"{'workload':12}{'server':{width}}{'in':>8}{'out':>8}" + "".join(f"{f'p{p}':>7}" for p in PERCENTILES) * 3)
    for result in results:
        rates = f"{result.prompt_tokens_per_second:8.0f}{result.reply_tokens_per_second:8.1f}"
        cells = (result.first_token_ms, result.between_chunks_ms, result.whole_reply_ms)
        times = "".join("".join(f"{ms:7.0f}" for ms in cell).ljust(21) for cell in cells)
        print(f"{result.workload:12}{result.server:{width}}{rates}{times} ms")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _writable(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return Path(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="[NAME=]URL", help="such as muntin=http://127.0.0.1:8000")
    parser.add_argument("--model", help="default: the first that each server lists")
    parser.add_argument(
        "--start",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="how to start that server; given for every server, they run one at a time",
    )
    load = parser.add_mutually_exclusive_group()
    load.add_argument("--only", nargs="+", choices=STANDARD, default=list(STANDARD), help="of the standard workloads")
    load.add_argument("--streams", nargs="+", type=_positive, metavar="N", help="instead, sweep the number of clients")
    parser.add_argument("--prompt-tokens", type=_positive, default=128, metavar="N", help="in a sweep; default: 128")
    parser.add_argument("--reply-tokens", type=_positive, default=128, metavar="N", help="in a sweep; default: 128")
    parser.add_argument("--requests", type=_positive, default=1, metavar="N", help="of each client in a sweep's round")
    parser.add_argument("--rounds", type=_positive, default=3, metavar="N", help="default: 3")
    parser.add_argument("--json", type=_writable, metavar="FILE")
    parser.add_argument("--plot", type=_writable, metavar="FILE", help="a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    if options.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install '.[plot]'")

    urls = dict(map(_name_and_url, options.servers))
    if len(urls) < len(options.servers):
        parser.error("two servers have the same name")
    if options.start and sorted(name for name, _ in options.start) != sorted(urls):
        parser.error(f"--start must be given once for each of {', '.join(urls)}, or not at all")

    shape = {"prompt": options.prompt_tokens, "reply": options.reply_tokens, "requests": options.requests}
    sweep = {f"{count} at once": Workload(clients=count, **shape) for count in options.streams or ()}
    workloads = sweep or {name: STANDARD[name] for name in options.only}
    if options.start:
        results = measure_alone(urls, dict(options.start), options.model, workloads, options.rounds)
    else:
        results = measure([_server(name, url, options.model) for name, url in urls.items()], workloads, options.rounds)
    print_table(results)
    if options.json:
        options.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    if options.plot:
        from benchmarks.plot import plot

        plot(results, options.plot)


if __name__ == "__main__":
    main()
