"""What the largest reply that the API allows costs everybody else.

One unstreamed request asks for the most choices, tokens and log-probabilities. Meanwhile `/health` is asked, which
shows how long the gateway pauses, and small requests go to the same model.
"""

import asyncio
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.comparison import Figure, compare, comparison_parser
from benchmarks.connection import ask_once, encode
from benchmarks.launched import launched
from benchmarks.tiny import write_tiny

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}
LARGEST = CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 1489, "ignore_eos": True}
"""Each token counts as 22 entries, so one token more would pass `limits.REPLY_ENTRIES`."""

SMALL = encode("/v1/chat/completions", CHAT | {"max_tokens": 1})
PROBE_SECONDS = 0.05


async def _figures(port: int) -> list[Figure]:
    await ask_once(port, SMALL)
    large = asyncio.create_task(ask_once(port, encode("/v1/chat/completions", LARGEST)))

    async def slowest(request: bytes) -> float:
        seconds = 0.0
        while not large.done():
            seconds = max(seconds, (await ask_once(port, request)).seconds)
            await asyncio.sleep(PROBE_SECONDS)
        return seconds

    reply, health, small = await asyncio.gather(large, slowest(encode("/health")), slowest(SMALL))
    return [
        ("the reply, MB", sum(map(len, reply.pieces)) / 1e6),
        ("the reply, s", reply.seconds),
        ("slowest /health, s", health),
        ("slowest small request, s", small),
    ]


def _measure(tiny: Path, source: Path) -> Iterator[Figure]:
    model = {"model": str(tiny), "name": "tiny", "pinned": True, "device": "cpu"}
    with launched(source, {"models": [model], "cpu_devices": 1}) as server:
        yield from uvloop.run(_figures(server.port))


def main() -> None:
    options = comparison_parser(__doc__, rounds=1).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options, partial(_measure, write_tiny(Path(folder, "tiny"))))


if __name__ == "__main__":
    main()
