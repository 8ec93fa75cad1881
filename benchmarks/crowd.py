"""Many clients at once against a running server, and how `/health` answers meanwhile.

python -m benchmarks.crowd URL MODEL [CLIENTS]
"""

import asyncio
import json
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass
class Result:
    statuses: Counter[int] = field(default_factory=Counter)
    health: Counter[int] = field(default_factory=Counter)
    slowest_health: float = 0.0
    seconds: float = 0.0


def crowd(url: str, model: str, clients: int, tokens: int = 16) -> Result:
    """Every second client streams."""
    return asyncio.run(_crowd(url, model, clients, tokens))


async def _call(url: str, path: str, body: dict[str, object] | None = None) -> int:
    """Over a bare socket, so that the clients take little CPU from the server."""
    address = urlsplit(url)
    data = json.dumps(body) if body else ""
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"Host: {address.netloc}\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
    reply = await reader.read()
    writer.close()
    status = int(reply.split()[1])
    return 0 if body and status == 200 and b'"finish_reason":"length"' not in reply else status  # 0: cut off


async def _crowd(url: str, model: str, clients: int, tokens: int) -> Result:
    result = Result()
    started = time.monotonic()
    body = {"model": model, "max_tokens": tokens, "ignore_eos": True}
    bodies = [body | {"prompt": f"Story {index}:", "stream": bool(index % 2)} for index in range(clients)]
    replies = asyncio.gather(*(_call(url, "/v1/completions", each) for each in bodies))
    while not replies.done():
        asked = time.monotonic()
        result.health[await _call(url, "/health")] += 1
        result.slowest_health = max(result.slowest_health, time.monotonic() - asked)
        await asyncio.wait([replies], timeout=0.1)
    result.statuses.update(replies.result())
    result.seconds = time.monotonic() - started
    return result


if __name__ == "__main__":
    print(crowd(sys.argv[1], sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 512))
