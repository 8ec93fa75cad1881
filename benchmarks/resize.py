"""Halving and doubling a filled 1 GiB cache under a stream: the longest wait for a token, and resident memory."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.client import SMOLLM, call, complete, tokens
from benchmarks.server import URL, serving


def _mebibytes(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def _cache() -> dict:
    return call(f"{URL}/v1/cache/status")


def _resize(pid: int, pages: int) -> None:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(complete, URL, SMOLLM, tokens(32), 400)
        time.sleep(1)
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = _cache()["geometry"]["bytes"]
        resident = _mebibytes(pid, "VmRSS")
        reply = call(f"{URL}/v1/cache/rebuild", num_pages=pages)
        after = _mebibytes(pid, "VmRSS")
        peak = _mebibytes(pid, "VmHWM")
        assert not stream.done()
        gaps = [1000 * gap for gap in stream.result().gaps]
    change = (reply["geometry"]["bytes"] - before) / 2**20
    moved = reply["last_rebuild"]["moved_pages"]
    print(
        f"geometry {change:+.0f} MiB, {moved} pages moved: longest gap {max(gaps):.0f} ms (median {median(gaps):.0f}), "
        f"resident {after - resident:+.0f} MiB, peak {peak - resident:+.0f} MiB"
    )


def main() -> None:
    with serving({"models": [{"model": SMOLLM, "pinned": True}]}):
        pid = call(f"{URL}/v1/cluster")["models"][0]["replicas"][0]["pids"][0]
        pages = _cache()["geometry"]["num_pages"]
        for _ in range(3):
            while _cache()["replicas"][0]["full"]["free"] > 1:
                complete(URL, SMOLLM, tokens(513), 1)
            _resize(pid, pages // 2)
            _resize(pid, pages)


if __name__ == "__main__":
    main()
