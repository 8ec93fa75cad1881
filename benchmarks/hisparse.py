"""How many long requests a tiny DeepSeek-V4 runs at once on one small CPU device, with HiSparse and without."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from benchmarks.client import call
from benchmarks.launched import launched
from tests.support.models import tokens, write_tiny

ROOT = Path(__file__).parents[1]
KEYS = {"name": "m", "pinned": True, "dtype": "float32", "max_running_requests": 16, "max_prefill_length": 2048}
KEYS |= {"max_model_len": 32_000, "memory_ratio": 1.0}
REPLY = 384
"""The first request is then still decoding when the last has finished its prompt."""


def _serve(folder: Path, device: str, hisparse: str, requests: int) -> list[list[int]]:
    """Send all requests at once, report on the most that held their whole prompts together, and return the replies."""
    args = {"cpu_device_memory": device, "models": [KEYS | {"model": str(folder), "hisparse_config": hisparse}]}
    with launched(ROOT, args) as server, ThreadPoolExecutor(requests) as pool:
        url = f"http://127.0.0.1:{server.port}"
        length = 32_000 - REPLY
        body = {"model": "m", "max_tokens": REPLY, "seed": 1, "ignore_eos": True, "return_token_ids": True}
        started = time.perf_counter()
        replies = [
            pool.submit(call, f"{url}/v1/completions", prompt=tokens(length, seed), **body) for seed in range(requests)
        ]
        most = 0
        while wait(replies, timeout=0.2).not_done:
            report = call(f"{url}/v1/cache/status?model=m")
            most = max(most, report["replicas"][0]["full"]["locked"] * report["geometry"]["page_size"] // length)
        seconds = time.perf_counter() - started
        (used,) = (each["used_bytes"] for each in call(f"{url}/v1/cluster")["devices"])
        traffic = report["replicas"][0]["hisparse"]
        print(
            f"With HiSparse {hisparse}, {used / 2**20:.1f} MiB of the device held {most} requests at once, in a full "
            f"pool of {report['geometry']['num_tokens']:,} tokens. All {requests} took {seconds:.0f} s."
            + (f" The hot buffers hit {traffic['hit_rate']:.0%}." if traffic else ""),
            flush=True,
        )
        return [reply.result()["choices"][0]["token_ids"] for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="185MiB", help="the memory of the device")
    parser.add_argument("--requests", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_tiny("sparse_deepseek_v4", Path(temporary))
        plain, sparse = (_serve(folder, options.device, each, options.requests) for each in ("off", "on"))
    equal = sum(ours == theirs for ours, theirs in zip(plain, sparse, strict=True))
    print(f"{equal} of the {options.requests} replies are equal.")


if __name__ == "__main__":
    main()
