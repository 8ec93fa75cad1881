"""Speed against hit rate for a MoE model of 4.3 GB, on a CPU device of 1.5 GiB and on one that holds it all.

With `--llama-server`, llama.cpp serves the same file afterwards. With `--page-cache`, another process takes all of the
machine's memory but that many GiB, so that misses go to the disk as they would on a small machine.
"""

import argparse
import mmap
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from pathlib import Path
from statistics import median

import psutil

from benchmarks.client import call, complete
from benchmarks.launched import launched
from benchmarks.random_moe import write_random_moe

ROOT = Path(__file__).parents[1]
SLOTS = (128, 384, 768, 1152, 1536)
PROMPT, SHORT_PROMPT, REPLY = 1024, 16, 128
KEYS = {"name": "m", "pinned": True, "max_model_len": 2048, "max_running_requests": 4}


def _speeds(url: str, rounds: int) -> str:
    """Return the medians of decoding and of prefill, in tokens a second. Every server gets the same prompts."""
    luck = random.Random(0)

    def prompt(length: int) -> list[int]:
        return [random.randrange(300, 30_000), *(luck.randrange(300, 30_000) for _ in range(length - 1))]

    sampling = {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0}
    complete(url, "m", prompt(PROMPT), REPLY, seed=0, **sampling)
    replies = [complete(url, "m", prompt(SHORT_PROMPT), REPLY, seed=seed, **sampling) for seed in range(rounds)]
    decode = median((reply.reply_tokens - 1) / sum(reply.gaps) for reply in replies)
    prefill = median(PROMPT / complete(url, "m", prompt(PROMPT), 1).first_token for _ in range(rounds))
    return f"{decode:.1f} | {prefill:.0f}"


def _memory(pid: int) -> str:
    """Return a process's peak of resident memory, mapped files included, and what it holds now without those."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    peak, own = (int(status[name].split()[0]) >> 10 for name in ("VmHWM", "RssAnon"))
    return f"{peak:,} | {own:,}"


def _report_muntin(file: Path, device: str, slots: Sequence[int | None], options: argparse.Namespace) -> None:
    args = {"cpu_device_memory": device, "models": [KEYS | {"model": str(file)}]}
    with launched(ROOT, args) as server, _page_cache_of(options.page_cache):
        url = f"http://127.0.0.1:{server.port}"
        (pid,) = call(f"{url}/v1/cluster")["models"][0]["replicas"][0]["pids"]
        for count in slots:
            if count:
                call(f"{url}/v1/cache/rebuild", model="m", moe_cache_size=count)
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak counts from here.
            before = call(f"{url}/v1/cache/status?model=m")["replicas"][0]["moe_cache"]
            speeds = _speeds(url, options.rounds)
            (replica,) = call(f"{url}/v1/cache/status?model=m")["replicas"]
            hits, misses = (replica["moe_cache"][name] - before[name] for name in ("hits", "misses"))
            name = f"Muntin, {replica['geometry']['moe_cache_size']:,} slots on {device}"
            print(f"| {name} | {hits / (hits + misses):.0%} | {speeds} | {_memory(pid)} |", flush=True)


def _report_llama_cpp(file: Path, flags: Sequence[str], options: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [options.llama_server, "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline", *flags]
    command += ["-t", str(len(os.sched_getaffinity(0))), "-np", "1", "-c", "2048", "--cache-ram", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _is_up(url):
                time.sleep(0.2)
            with _page_cache_of(options.page_cache):
                speeds = _speeds(url, options.rounds)
            print(f"| {' '.join(['llama.cpp', *flags])} | | {speeds} | {_memory(server.pid)} |", flush=True)
        finally:
            server.kill()


def _is_up(url: str) -> bool:
    with suppress(OSError):
        return bool(call(f"{url}/health"))
    return False


@contextmanager
def _page_cache_of(gibibytes: float | None) -> Iterator[None]:
    """Leave only that much of the machine's memory to files, whether they are mapped or not."""
    if gibibytes is None:
        yield
        return
    processes = get_context("spawn")
    is_full = processes.Event()
    ballast = processes.Process(target=_hold_memory, args=(int(gibibytes * 2**30), is_full), daemon=True)
    ballast.start()
    try:
        if not is_full.wait(120):
            raise RuntimeError("the memory could not be taken")
        yield
    finally:
        ballast.kill()
        ballast.join()


def _hold_memory(left: int, is_full: Event) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this process goes first.
    held = []
    while psutil.virtual_memory().available > left:
        held.append(mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    is_full.set()
    time.sleep(3600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="where to keep the model; one that is already there is used")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, compiled for this processor")
    parser.add_argument("--page-cache", type=float, help="the GiB of memory to leave for the weights")
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians of this many")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        file = (options.file or Path(temporary, "moe.gguf")).resolve()
        if not file.exists():
            write_random_moe(file)
        print("| Server | Hit rate | Decode | Prefill | Peak MiB | Anonymous MiB |\n|---|---|---|---|---|---|")
        _report_muntin(file, "1.5GiB", [None], options)
        if not options.page_cache:
            _report_muntin(file, "8GiB", SLOTS[::-1], options)
        if options.llama_server:
            _report_llama_cpp(file, ["--no-repack"], options)  # It then computes from the mapped file.
        if options.llama_server and not options.page_cache:
            _report_llama_cpp(file, [], options)


if __name__ == "__main__":
    main()
