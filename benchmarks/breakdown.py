"""Where each standard workload's time goes, with each part beside its own limit.

It runs an engine in this process, and reads the clocks that the CPU kernels keep. With `--http` it then runs the same
workloads through `muntin serve`, and says how much CPU each kind of process took.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.client import SMOLLM, complete
from benchmarks.engine import start
from benchmarks.launched import launched
from benchmarks.limits import Machine, ideal_steps, limit
from benchmarks.roofline import IdealStep
from benchmarks.workloads import STANDARD, Workload
from cluster import hub
from workers.engine import Engine
from workers.kernels.cpu.tape import Opcode
from workers.messages import Request, Sampling

PARTS = (*IdealStep._fields, "other kernels", "barriers", "Python")


def run_on_engine(engine: Engine, workload: Workload) -> None:
    waiting = {str(client): prompts for client, prompts in enumerate(workload.prompts())}

    def send_next(client: str) -> None:
        if waiting[client]:
            engine.scheduler.add(Request(client, waiting[client].pop(0), workload.reply, Sampling(**workload.sampling)))

    for client in waiting:
        send_next(client)
    while engine.busy:
        for output in engine.step():
            if output.finish:
                send_next(output.request_id)


def seconds_by_part(engine: Engine, work: Callable[[], object]) -> Counter[str]:
    """Time `work`. A kernel's time is the mean over the threads, so what a thread waits counts under barriers."""
    team = engine.runner.kernels.team
    run_tape = team.run
    seconds = Counter[str]()

    def timed(*arguments: object) -> None:
        began = time.perf_counter()
        run_tape(*arguments)
        seconds["barriers"] += time.perf_counter() - began

    team.time_shares()
    began = time.perf_counter()
    with patch.object(team, "run", timed):
        work()
    on_tape = seconds["barriers"]
    seconds["Python"] = time.perf_counter() - began - on_tape
    for (opcode, sampled), share in team.time_shares().items():
        seconds[_part_of(opcode, sampled)] += share * on_tape
        seconds["barriers"] -= share * on_tape
    return seconds


def _part_of(opcode: Opcode, sampled: bool) -> str:
    if opcode in (Opcode.LINEAR, Opcode.MOE_LINEAR):
        return "logits" if sampled else "linear"
    if opcode in (Opcode.CONVOLVE, Opcode.DELTA_RULE):
        return "recurrent"
    return "attention" if opcode in (Opcode.ATTEND, Opcode.ATTEND_UNCACHED) else "other kernels"


def _report_engine(name: str, workloads: dict[str, Workload], rounds: int) -> None:
    machine = Machine.measure()
    model = hub.resolve(name, "main").description
    print(f"This machine gives {machine}. Times are the fastest round's in ms, with their limits in brackets.")
    print(f"{'':10}{''.join(f'{part:>16}' for part in (*PARTS, 'tokens/s'))}")
    engine = start(name)
    for label, workload in workloads.items():
        work = partial(run_on_engine, engine, workload)
        seconds = min((seconds_by_part(engine, work) for _ in range(rounds)), key=Counter.total)
        cells = {part: f"{1000 * seconds[part]:,.0f}" for part in PARTS}
        for part, works in zip(IdealStep._fields, zip(*ideal_steps(model, workload), strict=True), strict=True):
            cells[part] += f" ({1000 * sum(map(machine.seconds, works)):,.0f})"
        rate = f"{workload.counted_tokens / seconds.total():.1f} ({limit(machine, model, workload):.1f})"
        print(f"{label:10}{''.join(f'{cell:>16}' for cell in (*cells.values(), rate))}", flush=True)
    engine.close()


def _report_server(name: str, workloads: dict[str, Workload], rounds: int) -> None:
    with launched(Path(__file__).parents[1], {"models": [{"name": "m", "model": name, "pinned": True}]}) as server:
        ask = partial(complete, f"http://127.0.0.1:{server.port}", "m")
        for label, workload in workloads.items():
            before = server.cpu_seconds() + Counter({"this client": time.process_time()})
            began = time.perf_counter()
            for _ in range(rounds):
                workload.send(ask)
            seconds = time.perf_counter() - began
            used = server.cpu_seconds() + Counter({"this client": time.process_time()}) - before
            shares = ", ".join(f"{role} {spent / seconds:.1%}" for role, spent in used.most_common())
            print(f"{label}: {rounds * workload.counted_tokens / seconds:.1f} tokens/s. Of a core: {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM, help="a hub id or a folder")
    parser.add_argument("--only", nargs="+", choices=STANDARD, default=["solo", "batch", "prefill", "agents"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--http", action="store_true")
    options = parser.parse_args()
    workloads = {label: STANDARD[label] for label in options.only}
    _report_engine(options.model, workloads, options.rounds)
    if options.http:
        _report_server(options.model, workloads, options.rounds)


if __name__ == "__main__":
    main()
