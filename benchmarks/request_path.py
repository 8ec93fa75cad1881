"""What the layers between a client and the engine cost, and how evenly they stream.

python -m benchmarks.request_path before=../old after=.

requests  a tiny model answers 1-token requests from 64 clients
streams   a tiny model streams to 16 clients, and then to 256
gaps      SmolLM2-135M streams to one client, and then to 16
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import randrange
from statistics import median

import uvloop

from benchmarks.client import SMOLLM, BadReply
from benchmarks.comparison import Figure, by_role, compare, comparison_parser
from benchmarks.connection import KeptConnection, Response, encode
from benchmarks.launched import LaunchedServer, launched
from benchmarks.tiny import write_tiny

PARTS = ("requests", "streams", "gaps")
TINY_VOCABULARY = 512
PROMPT_TOKENS = 8
SMOLLM_REPLY_TOKENS = 256
WARM_UP_SECONDS = 1.0


@dataclass(frozen=True)
class Load:
    """What some clients got, each of which sent one request after another."""

    responses: list[list[Response]]  # by client
    seconds: float
    cpu_seconds: Counter[str]
    client_cpu_seconds: float
    tokens: int
    chunks: int


def _request(reply_tokens: int) -> bytes:
    """A reply of one token is not streamed. The prompt is shorter than a page, so no cache holds it."""
    prompt = [randrange(300, TINY_VOCABULARY) for _ in range(PROMPT_TOKENS)]
    body = {"model": "model", "prompt": prompt, "max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
    if reply_tokens > 1:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return encode("/v1/completions", body)


async def _client(port: int, request: bytes, until: float) -> list[Response]:
    with await KeptConnection.open(port) as connection:
        responses = [await connection.expect_ok(request)]
        while time.perf_counter() < until:
            responses.append(await connection.expect_ok(request))
        return responses


async def _clients(port: int, clients: int, reply_tokens: int, seconds: float) -> list[list[Response]]:
    until = time.perf_counter() + seconds
    return await asyncio.gather(*(_client(port, _request(reply_tokens), until) for _ in range(clients)))


def _load(server: LaunchedServer, clients: int, reply_tokens: int, seconds: float) -> Load:
    """Warm up, and then start requests for `seconds`. The time counted ends with the last reply."""
    uvloop.run(_clients(server.port, clients, min(reply_tokens, 16), WARM_UP_SECONDS))
    cpu_before = server.cpu_seconds()
    client_cpu_before = time.process_time()
    started = time.perf_counter()
    responses = uvloop.run(_clients(server.port, clients, reply_tokens, seconds))
    elapsed = time.perf_counter() - started
    client_cpu_seconds = time.process_time() - client_cpu_before
    cpu_seconds = server.cpu_seconds() - cpu_before
    chunks = [_count_chunks(response, reply_tokens) for each in responses for response in each]
    return Load(
        responses=responses,
        seconds=elapsed,
        cpu_seconds=cpu_seconds,
        client_cpu_seconds=client_cpu_seconds,
        tokens=len(chunks) * reply_tokens,
        chunks=sum(chunks),
    )


def _count_chunks(response: Response, reply_tokens: int) -> int:
    """Count the events that carry a choice, and refuse a reply that is not whole."""
    texts = [line.removeprefix(b"data:").strip() for line in response.body.splitlines()]
    events = [json.loads(text) for text in texts if text.startswith(b"{")]
    if (events[-1].get("usage") or {}).get("completion_tokens") != reply_tokens:
        raise BadReply(f"a reply of {reply_tokens} tokens ended with {events[-1]}")
    return sum(bool(event.get("choices")) for event in events)


def _requests(server: LaunchedServer, options: argparse.Namespace) -> Iterator[Figure]:
    load = _load(server, options.clients, reply_tokens=1, seconds=options.seconds)
    name = f"tiny, {options.clients} clients"
    yield f"{name}: requests/s", load.tokens / load.seconds
    yield from by_role(f"{name}: CPU ms a request", load.cpu_seconds, scale=1000 / load.tokens)
    yield f"{name}: the client's CPU ms a request", 1000 * load.client_cpu_seconds / load.tokens


def _streams(server: LaunchedServer, options: argparse.Namespace) -> Iterator[Figure]:
    rates = []
    for streams in options.streams:
        load = _load(server, streams, options.reply_tokens, options.seconds)
        name = f"tiny, {streams} at once"
        rates.append(load.tokens / load.seconds)
        yield f"{name}: tokens/s", rates[-1]
        yield f"{name}: chunks/s", load.chunks / load.seconds
        yield from _cpu_shares(name, load)
    if len(rates) > 1:
        yield f"tiny: tokens/s of {options.streams[-1]} over {options.streams[0]}", rates[-1] / rates[0]


def _gaps(server: LaunchedServer, options: argparse.Namespace) -> Iterator[Figure]:
    for streams in (1, 16):
        load = _load(server, streams, SMOLLM_REPLY_TOKENS, options.seconds)
        gaps = sorted(steady_gaps(load.responses))
        name = f"SmolLM2, {streams} at once"
        yield f"{name}: tokens/s", load.tokens / load.seconds
        yield f"{name}: median gap, ms", 1000 * median(gaps)
        yield f"{name}: p99 gap, ms", 1000 * gaps[int(0.99 * len(gaps))]
        yield f"{name}: longest gap, ms", 1000 * gaps[-1]
        yield from _cpu_shares(name, load)


def _cpu_shares(name: str, load: Load) -> Iterator[Figure]:
    """Leave out the processes that took under 2% of a core."""
    total, *parts = by_role(f"{name}: % of a core", load.cpu_seconds, scale=100 / load.seconds)
    yield total
    yield from (part for part in parts if part[1] >= 2)
    yield f"{name}: the client's % of a core", 100 * load.client_cpu_seconds / load.seconds


def steady_gaps(responses: list[list[Response]]) -> Iterator[float]:
    """Yield the gaps between a stream's chunks while no request waits for its first, and none has ended."""
    for together in zip(*responses, strict=False):
        start = max(response.arrivals[0] for response in together)
        end = min(response.sent + response.seconds for response in together)
        for response in together:
            yield from (
                later - earlier for earlier, later in pairwise(response.arrivals) if start <= earlier < later < end
            )


def _measure(options: argparse.Namespace, tiny: Path, source: Path) -> Iterator[Figure]:
    def args(**model: object) -> dict:
        return {"models": [{"name": "model", "pinned": True, "device": "cpu", **model}], "cpu_devices": 1}

    if {"requests", "streams"} & set(options.only):
        with launched(source, args(model=str(tiny), max_running_requests=options.max_running_requests)) as server:
            if "requests" in options.only:
                yield from _requests(server, options)
            if "streams" in options.only:
                yield from _streams(server, options)
    if "gaps" in options.only:
        with launched(source, args(model=SMOLLM)) as server:
            yield from _gaps(server, options)


def main() -> None:
    parser = comparison_parser(__doc__, rounds=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=8, help="for which each load starts new requests")
    parser.add_argument("--clients", type=int, default=64, help="of `requests`")
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 256], help="of `streams`")
    parser.add_argument("--reply-tokens", type=int, default=1024, help="of each stream in `streams`")
    parser.add_argument("--max-running-requests", type=int, default=256, help="of the tiny model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny(Path(folder, "tiny"), vocabulary=TINY_VOCABULARY)
        compare(options, partial(_measure, options, tiny))


if __name__ == "__main__":
    main()
