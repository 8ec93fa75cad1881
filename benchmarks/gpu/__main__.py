"""Check the Triton kernels and the engine on a GPU, and time them. Needs no Ray, no pydantic and no download."""

import argparse
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
import triton

from benchmarks.gpu import card, checks, delta_rule, embedders, kernels, matrices, models, speculation
from benchmarks.gpu.jobs import Job, Outcome, run_jobs
from workers import cpu_info


def report(outcomes: Iterable[Outcome], silent: Iterable[str] = ()) -> list[bool]:
    """Print each outcome as it comes, but for those with a name in `silent`. Return which ones passed."""
    passed = []
    for outcome in outcomes:
        if outcome.name not in silent:
            print(f"{'ok' if outcome.passed else 'FAILED':7}{outcome.name} ({outcome.seconds:.0f} s)")
            print(textwrap.indent(outcome.output, " " * 7), end="", flush=True)
            passed.append(outcome.passed)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only what has one of these in its name: check, time, 8B, MoE...")
    parser.add_argument("--processes", type=int, default=len(cpu_info.usable_cores()), help="checks to run at once")
    timeout = 300 if card.IS_REAL else 900  # The interpreter needs five minutes for the longest check.
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds after which one job is stopped")
    arguments = parser.parse_args()
    if card.IS_REAL and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. With TRITON_INTERPRET=1 the checks run on the CPU, slowly.")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as an engine does
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    name = torch.cuda.get_device_name() if card.IS_REAL else "Triton's interpreter, so the times mean nothing"
    versions = [f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers)]
    print(name, card.dtypes()[-1], *versions, sep="; ", flush=True)

    def is_wanted(job: Job) -> bool:
        return any(word in job.name for word in arguments.only or [""])

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        model_jobs = [*models.jobs(root), *speculation.model_jobs(root), *embedders.model_jobs(root)]
        model_jobs = [(write, time) for write, time in model_jobs if is_wanted(time)]
        kernel_timings = [*kernels.jobs(), *delta_rule.jobs(), *matrices.jobs(), *embedders.kernel_jobs()]
        kernel_timings = list(filter(is_wanted, kernel_timings))
        # The kernels' timings run twice. The first run, beside the checks, only compiles them.
        shared = [*(write for write, _ in model_jobs), *filter(is_wanted, checks.jobs()), *kernel_timings]
        outcomes = run_jobs(shared, at_once=arguments.processes, timeout=arguments.timeout)
        passed = report(outcomes, silent=[job.name for job in kernel_timings])
        alone = [*(time for _, time in model_jobs), *kernel_timings]
        passed += report(run_jobs(alone, at_once=1, timeout=arguments.timeout))
    print(f"{sum(passed)} of {len(passed)} passed")
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
