"""How long eight running streams wait for a chunk, alone and while a prompt of 1,536 tokens is computed."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.client import SMOLLM, complete, tokens


def _round(url: str, model: str) -> None:
    with ThreadPoolExecutor(8) as pool:
        running = [pool.submit(complete, url, model, tokens(32), 200) for _ in range(8)]
        time.sleep(1)
        arrival = complete(url, model, tokens(1536), 1)
    streams = [stream.result().chunks for stream in running]
    end = arrival.chunks[0]
    assert all(chunks[0] < arrival.sent < end < chunks[-1] for chunks in streams), "the streams must outlast it"
    gaps = [gap for chunks in streams for gap in pairwise(chunks)]
    during = max(b - a for a, b in gaps if b > arrival.sent and a < end)
    after = max(b - a for a, b in gaps if a >= end)
    print(
        f"longest gap {1000 * during:.0f} ms beside the prompt and {1000 * after:.0f} ms after it; "
        f"its first token took {arrival.first_token:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", default=SMOLLM)
    options = parser.parse_args()
    complete(options.url, options.model, tokens(8), 1)
    for _ in range(5):
        _round(options.url, options.model)


if __name__ == "__main__":
    main()
