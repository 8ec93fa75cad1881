"""What many large bodies at once cost the server, and everybody else.

python -m benchmarks.bodies before=../old after=.

One API key sends the bodies. Meanwhile `/health` is asked, and another key sends small requests. A server that adds
more memory than `--kill-at` is killed, to save the machine.
"""

import argparse
import asyncio
import json
import random
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from string import ascii_lowercase

import psutil
import uvloop

from benchmarks.comparison import Figure, compare, comparison_parser
from benchmarks.connection import KeptConnection, ask_once, encode
from benchmarks.launched import LaunchedServer, launched
from benchmarks.tiny import write_tiny

LARGE_KEY = "sends-large-bodies"
OTHER_KEY = "sends-small-requests"
HEALTH = encode("/health")
SMALL = encode("/v1/completions", {"model": "tiny", "prompt": "Once upon a time", "max_tokens": 1}, OTHER_KEY)
PROBE_SECONDS = 0.05
SAMPLE_SECONDS = 0.05
RESERVE_BYTES = 2 << 30
"""The server is also killed when the machine has less memory than this left."""

LEFTOVER_BYTES = 256 << 20
"""A server that still holds this much more than at its start is replaced before the next case."""


def _text(size: int, letters: str = ascii_lowercase) -> str:
    """Return words that take about `size` bytes in UTF-8."""
    generator = random.Random(0)
    passage = "".join("".join(generator.choices(letters, k=generator.randint(2, 9))) + " " for _ in range(500))
    return passage * (size // len(passage.encode()))


def _chat(size: int) -> list[dict]:
    return [{"role": role, "content": _text(size // 200)} for role in ("assistant", "user")] * 100


SHAPES: dict[str, tuple[str, Callable[[int], dict]]] = {
    "prompt": ("/v1/completions", lambda size: {"prompt": _text(size), "max_tokens": 1}),
    "chat": ("/v1/chat/completions", lambda size: {"messages": _chat(size), "max_tokens": 1}),
    "token-ids": ("/v1/completions", lambda size: {"prompt": [1000] * (size // 5), "max_tokens": 1}),
    "tokenize": ("/tokenize", lambda size: {"prompt": _text(size)}),
    "objects": ("/v1/chat/completions", lambda size: {"messages": [{}] * (size // 3)}),
    "non-ascii": ("/v1/completions", lambda size: {"prompt": _text(size, "aéжλ語한🙂"), "max_tokens": 1}),
}
"""The route of each shape, and a function from a size in bytes to its fields."""


def _large_request(shape: str, megabytes: float) -> bytes:
    path, fields = SHAPES[shape]
    body = json.dumps({"model": "tiny"} | fields(int(megabytes * 1e6)), ensure_ascii=False, separators=(",", ":"))
    return encode(path, body.encode(), LARGE_KEY)


async def _outcome(port: int, request: bytes, patience: float) -> tuple[str, float]:
    """Return the status, or why there was none, and how long it took."""
    started = time.perf_counter()
    try:
        async with asyncio.timeout(patience):
            with await KeptConnection.open(port) as connection:
                outcome = str((await connection.send(request)).status)
    except TimeoutError:
        outcome = "timeout"
    except OSError:
        outcome = "reset"
    return outcome, time.perf_counter() - started


async def _burst(port: int, request: bytes, options: argparse.Namespace) -> list[list[tuple[str, float]]]:
    """Return the outcomes of the large bodies, of `/health` and of the other key's requests."""
    large = asyncio.gather(*(_outcome(port, request, options.patience) for _ in range(options.bodies)))

    async def probe(small_request: bytes) -> list[tuple[str, float]]:
        outcomes = [await _outcome(port, small_request, options.patience)]
        while not large.done():
            await asyncio.sleep(PROBE_SECONDS)
            outcomes.append(await _outcome(port, small_request, options.patience))
        return outcomes

    return await asyncio.gather(large, probe(HEALTH), probe(SMALL))


def _watch_memory(server: LaunchedServer, limit: float, done: threading.Event) -> tuple[int, bool]:
    """Return the server's peak memory until `done`, and whether it had to be killed."""
    peak = 0
    while True:
        is_last = done.wait(SAMPLE_SECONDS)
        peak = max(peak, server.rss_bytes())
        if peak > limit or psutil.virtual_memory().available < RESERVE_BYTES:
            server.kill()
            return peak, True
        if is_last:
            return peak, False


def _tally(outcomes: list[tuple[str, float]]) -> str:
    counts = Counter(outcome for outcome, _ in outcomes)
    return ", ".join(f"{count} x {outcome}" for outcome, count in sorted(counts.items()))


def _case(server: LaunchedServer, at_start: int, request: bytes, options: argparse.Namespace) -> tuple[dict, bool]:
    """Return one burst's figures, and whether the server is fit for another."""
    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(_watch_memory, server, at_start + options.kill_at * 1e9, done)
        try:
            large, health, small = uvloop.run(_burst(server.port, request, options))
        finally:
            done.set()
    peak, was_killed = watcher.result()
    figures = {
        "statuses": _tally(large) + (" (killed for its memory)" if was_killed else ""),
        "slowest body, s": max(seconds for _, seconds in large),
        "peak added memory, MB": (peak - at_start) / 1e6,
        "slowest /health, s": max(seconds for _, seconds in health),
        "slowest of the other key, s": max(seconds for _, seconds in small),
        "failures of those two": _tally([each for each in health + small if each[0] != "200"]) or "none",
    }
    has_answered = all(outcome != "timeout" for outcome, _ in large)
    return figures, has_answered and not was_killed and server.rss_bytes() < at_start + LEFTOVER_BYTES


def _measure(options: argparse.Namespace, tiny: Path, source: Path) -> Iterator[Figure]:
    args = {"models": [{"model": str(tiny), "name": "tiny", "pinned": True, "device": "cpu"}], "cpu_devices": 1}
    cases = deque((shape, megabytes) for megabytes in options.megabytes for shape in options.only)
    while cases:
        with launched(source, args, MUNTIN_API_KEYS=f"{LARGE_KEY},{OTHER_KEY}") as server:
            uvloop.run(ask_once(server.port, SMALL))
            at_start = server.rss_bytes()
            is_fit = True
            while cases and is_fit:
                shape, megabytes = cases.popleft()
                figures, is_fit = _case(server, at_start, _large_request(shape, megabytes), options)
                yield from ((f"{megabytes:g} MB {shape}: {name}", value) for name, value in figures.items())


def main() -> None:
    parser = comparison_parser(__doc__, rounds=1)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--megabytes", nargs="+", type=float, default=[30, 3], help="the sizes of body to try")
    parser.add_argument("--bodies", type=int, default=20, help="how many are sent at once")
    parser.add_argument("--context", type=int, default=32_768, help="the model's, in tokens")
    parser.add_argument("--patience", type=float, default=60, help="the seconds after which a client gives up")
    parser.add_argument("--kill-at", type=float, default=8, metavar="GB", help="of added memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny(Path(folder, "tiny"), context=options.context)
        compare(options, partial(_measure, options, tiny))


if __name__ == "__main__":
    main()
