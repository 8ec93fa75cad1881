"""The compiled loop that runs a tape on several threads.

Each instruction is cut into tasks, and all tasks of all steps are numbered in one sequence. A thread claims the next
number once every task of the earlier instructions is done. No task belongs to a thread, so when another process takes
a core, the remaining threads do its share.
"""

from typing import Any

from numpy.typing import NDArray

from workers.kernels.cpu import all_reduce, attention, linear, moe, rowwise
from workers.kernels.cpu.jit import entry, kernel
from workers.kernels.cpu.simd import Pointer, addresses, elements, floats, integers, operands, store
from workers.kernels.cpu.sync import COUNTER_STRIDE, atomic_add, atomic_load, claim, sleep_while, wait_until, wake_all
from workers.kernels.cpu.tape import Instruction, Opcode, StepRecord

# The offsets of the counters that a team shares.
PUBLISHED = 0  # tasks that the leader has announced
CLAIMED = COUNTER_STRIDE  # tasks that a thread has taken
DONE = 2 * COUNTER_STRIDE  # tasks that are finished
CLOSED = 3 * COUNTER_STRIDE  # nonzero once the helpers must exit

ROWS_PER_TASK = 16

THREAD_YIELDS = 100
"""How often a waiting thread yields its core before it naps."""


@kernel
def _count_tasks(op: Instruction, step: StepRecord) -> int:
    rows = step.sampled_rows if op.sampled else step.rows
    if op.opcode == Opcode.LINEAR:
        return linear.count_tasks(op, rows, step.threads)
    if op.opcode == Opcode.WRITE_KV_CACHE or op.opcode == Opcode.ATTEND:
        return step.span_count * op.kv_heads
    if op.opcode == Opcode.MOE_LINEAR:
        return op.experts * linear.panel_runs(op, step.threads)
    if op.opcode == Opcode.BARRIER or op.opcode == Opcode.MOE_SORT:
        return 1
    return -(-rows // ROWS_PER_TASK)


@kernel
def _run_task(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    """Run one of an instruction's tasks with the kernel for its opcode."""
    rows = step.sampled_rows if op.sampled else step.rows
    if op.opcode == Opcode.LINEAR:
        linear.run(op, rows, step.threads, task, scratch)
    elif op.opcode == Opcode.WRITE_KV_CACHE:
        attention.write_kv_cache(op, step, task, scratch)
    elif op.opcode == Opcode.ATTEND:
        attention.attend(op, step, step.span_count * op.kv_heads - 1 - task, scratch)  # the longest first
    elif op.opcode == Opcode.MOE_SORT:
        moe.sort(op, rows)
    elif op.opcode == Opcode.MOE_LINEAR:
        moe.multiply(op, step.threads, task, scratch)
    elif op.opcode == Opcode.BARRIER:
        all_reduce.barrier(op)
    else:  # The other kernels work on one row at a time.
        for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
            if op.opcode == Opcode.NORM:
                rowwise.norm(op, row, scratch)
            elif op.opcode == Opcode.ADD:
                rowwise.add(op, row)
            elif op.opcode == Opcode.ALL_REDUCE:
                all_reduce.sum_parts(op, row)
            elif op.opcode == Opcode.EMBED:
                rowwise.embed(op, step, row, scratch)
            elif op.opcode == Opcode.MOE_DISPATCH:
                moe.dispatch(op, row, scratch)
            elif op.opcode == Opcode.MOE_COMBINE:
                moe.combine(op, row)
            elif op.opcode == Opcode.CAST:
                rowwise.copy(op, source_row=row, target=operands(op.target, scratch), target_row=row)
            else:  # COPY or SELECT_SAMPLED
                source_row = integers(step.sampled)[row] if op.opcode == Opcode.SELECT_SAMPLED else row
                rowwise.copy(op, source_row=source_row, target=floats(op.target), target_row=row)


@kernel
def _publish(tape: NDArray[Any], step: StepRecord, first_tasks: Pointer, counters: Pointer) -> None:
    """Cut the step's rows into spans, number its tasks, and wake the helpers."""
    spans = addresses(step.spans)
    table_starts = integers(step.table_starts)
    step.span_count = 0
    for row in range(step.rows):
        if (
            row == 0
            or table_starts[row] != table_starts[row - 1]
            or integers(step.positions)[row] % attention.BLOCK == 0
        ):
            store(spans + step.span_count, row)
            step.span_count += 1
    store(spans + step.span_count, step.rows)
    store(first_tasks + step.start, counters[PUBLISHED])
    for index in range(step.start, step.stop):
        store(first_tasks + (index + 1), first_tasks[index] + _count_tasks(tape[index], step))
    atomic_add(counters + PUBLISHED, first_tasks[step.stop] - first_tasks[step.start])
    if step.threads > 1:
        wake_all(counters + PUBLISHED)


@entry
def work(
    tape: NDArray[Any],
    steps: NDArray[Any],
    first_tasks_address: int,
    counters_address: int,
    scratch: NDArray[Any],
    leads: bool,
) -> None:
    """Claim and run tasks. Every thread of a team calls this.

    The leader publishes `steps[0]` and returns when it is done. A helper serves every step until `CLOSED` is set.

    `first_tasks` holds the number of each instruction's first task. A helper that wakes late may read it while the
    next step is being written, but then its claim fails, since the numbers never repeat.
    """
    step = steps[0]
    first_tasks = addresses(first_tasks_address)
    counters = addresses(counters_address)
    if leads:
        _publish(tape, step, first_tasks, counters)
    while True:
        end = atomic_load(counters + PUBLISHED)
        index = step.start
        if atomic_load(counters + CLOSED):
            return
        ticket = atomic_load(counters + CLAIMED)
        while ticket < end:
            # Find the instruction that the task belongs to, and wait for all earlier instructions.
            while index + 1 < step.stop and ticket >= first_tasks[index + 1]:
                index += 1
            first_task = min(first_tasks[index], ticket)
            wait_until(counters + DONE, first_task, THREAD_YIELDS)
            if claim(counters + CLAIMED, ticket):
                _run_task(tape[index], step, ticket - first_task, elements(scratch.ctypes.data, scratch))
                atomic_add(counters + DONE, 1)
            ticket = atomic_load(counters + CLAIMED)
        if leads:
            wait_until(counters + DONE, end, THREAD_YIELDS)
            return
        sleep_while(counters + PUBLISHED, end)


@entry
def dismiss(counters_address: int) -> None:
    """Make the helpers exit. Changing `PUBLISHED` keeps one that is about to sleep from missing the wake-up."""
    counters = addresses(counters_address)
    atomic_add(counters + CLOSED, 1)
    atomic_add(counters + PUBLISHED, -1)
    wake_all(counters + PUBLISHED)
