"""Runs each check or timing in a process of its own, since an illegal access spoils a process's CUDA context."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass

import psutil
import transformers

_PRELOADED = ["benchmarks.gpu.checks", "benchmarks.gpu.kernels", "benchmarks.gpu.models", "torch._dynamo"]
"""Imported once for all jobs. None may start CUDA at import, because CUDA does not survive a fork."""


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[], object]  # must be picklable; it fails by raising, and reports by printing


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    output: str


def run_jobs(jobs: Sequence[Job], *, at_once: int, timeout: float) -> Iterator[Outcome]:
    """Start the jobs in order, and yield each one's outcome as soon as it has ended."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking whether there is a GPU then does not start CUDA.
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with ThreadPoolExecutor(at_once) as pool:
        for ended in as_completed([pool.submit(_run, job, timeout) for job in jobs]):
            yield ended.result()


def _run(job: Job, timeout: float) -> Outcome:
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = multiprocessing.get_context("forkserver").Process(target=_work_into, args=(job.work, log.name))
        process.start()
        process.join(timeout)
        ending = ""
        if process.exitcode is None:
            ending = f"It was stopped after {timeout:g} s.\n"
            _kill_with_children(process.pid)
            process.join()
        elif process.exitcode < 0:
            ending = f"It died of signal {-process.exitcode}.\n"
        seconds = time.monotonic() - started
        return Outcome(job.name, passed=process.exitcode == 0, seconds=seconds, output=log.read() + ending)


def _work_into(work: Callable[[], object], log: str) -> None:
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    work()


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
