"""Running a tape on several threads.

Each instruction is cut into tasks, and all tasks of all steps are numbered in one sequence. A thread claims the next
number once every task of the earlier instructions is done. No task belongs to a thread, so when another process takes
a core, the remaining threads do its share.
"""

from typing import Any

from numpy.typing import NDArray

from workers.kernels.cpu import attention, linear, moe, rowwise
from workers.kernels.cpu.jit import entry, kernel
from workers.kernels.cpu.simd import Pointer, addresses, elements, floats, integers, operands, store
from workers.kernels.cpu.sync import claim, increase, observe, sleep_while, wait_until, wake_all
from workers.kernels.cpu.tape import Code, Instruction, StepRecord

LINE = 16
"""Words between two counters, so that no two share a cache line."""

PUBLISHED, CLAIMED, DONE, CLOSED = range(0, 4 * LINE, LINE)
ROWS_PER_TASK = 16

THREAD_YIELDS, RANK_YIELDS = 100, 1000
"""Before a wait turns to naps. Ranks with uneven shares of heads wait at every barrier, and a nap oversleeps."""


@kernel
def _count_tasks(op: Instruction, step: StepRecord) -> int:
    rows = step.sampled_rows if op.sampled else step.rows
    if op.code == Code.LINEAR:
        return linear.count_tasks(op, rows, step.threads)
    if op.code == Code.WRITE_PAGES or op.code == Code.ATTEND:
        return step.span_count * op.kv_heads
    if op.code == Code.EXPERTS:
        return op.experts * linear.panel_runs(op, step.threads)
    return 1 if op.code == Code.MEET or op.code == Code.SORT else -(-rows // ROWS_PER_TASK)


@kernel
def _meet(op: Instruction) -> None:
    """A barrier between ranks: each counts its own arrivals."""
    arrivals = addresses(op.source)
    count = increase(arrivals + op.first * LINE, 1) + 1
    for rank in range(op.count):
        wait_until(arrivals + rank * LINE, count, RANK_YIELDS)


@kernel
def _run_task(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    rows = step.sampled_rows if op.sampled else step.rows
    if op.code == Code.LINEAR:
        linear.run(op, rows, step.threads, task, scratch)
    elif op.code == Code.WRITE_PAGES:
        attention.write_pages(op, step, task, scratch)
    elif op.code == Code.ATTEND:
        attention.attend(op, step, step.span_count * op.kv_heads - 1 - task, scratch)  # the longest first
    elif op.code == Code.SORT:
        moe.sort(op, rows)
    elif op.code == Code.EXPERTS:
        moe.multiply(op, step.threads, task, scratch)
    elif op.code == Code.MEET:
        _meet(op)
    else:
        for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
            if op.code == Code.NORM:
                rowwise.norm(op, row, scratch)
            elif op.code == Code.ADD:
                rowwise.add(op, row)
            elif op.code == Code.SUM:
                rowwise.all_reduce(op, row)
            elif op.code == Code.EMBED:
                rowwise.embed(op, step, row, scratch)
            elif op.code == Code.SPREAD:
                moe.spread(op, row, scratch)
            elif op.code == Code.COMBINE:
                moe.combine(op, row)
            elif op.code == Code.NARROW:
                rowwise.copy(op, row, operands(op.target, scratch), row)
            else:
                rowwise.copy(op, integers(step.sampled)[row] if op.code == Code.SELECT else row, floats(op.target), row)


@kernel
def _publish(tape: NDArray[Any], step: StepRecord, firsts: Pointer, counters: Pointer) -> None:
    """Cut the step's rows into spans, number its tasks, and wake the helpers."""
    spans, tables = addresses(step.spans), integers(step.tables)
    step.span_count = 0
    for row in range(step.rows):
        if row == 0 or tables[row] != tables[row - 1] or integers(step.positions)[row] % attention.BLOCK == 0:
            store(spans + step.span_count, row)
            step.span_count += 1
    store(spans + step.span_count, step.rows)
    store(firsts + step.start, counters[PUBLISHED])
    for index in range(step.start, step.stop):
        store(firsts + (index + 1), firsts[index] + _count_tasks(tape[index], step))
    increase(counters + PUBLISHED, firsts[step.stop] - firsts[step.start])
    if step.threads > 1:
        wake_all(counters + PUBLISHED)


@entry
def work(
    tape: NDArray[Any], steps: NDArray[Any], firsts_at: int, counters_at: int, scratch: NDArray[Any], leads: bool
) -> None:
    """The leader publishes `steps[0]` and returns when it is done. A helper serves every step until `CLOSED` is set.

    `firsts` holds each instruction's first task. A helper that wakes late may read it while the next step is being
    written, but then its claim fails, since the numbers never repeat.
    """
    step, firsts, counters = steps[0], addresses(firsts_at), addresses(counters_at)
    if leads:
        _publish(tape, step, firsts, counters)
    while True:
        end = observe(counters + PUBLISHED)
        index = step.start
        if observe(counters + CLOSED):
            return
        ticket = observe(counters + CLAIMED)
        while ticket < end:
            while index + 1 < step.stop and ticket >= firsts[index + 1]:
                index += 1
            first = min(firsts[index], ticket)
            wait_until(counters + DONE, first, THREAD_YIELDS)
            if claim(counters + CLAIMED, ticket):
                _run_task(tape[index], step, ticket - first, elements(scratch.ctypes.data, scratch))
                increase(counters + DONE, 1)
            ticket = observe(counters + CLAIMED)
        if leads:
            wait_until(counters + DONE, end, THREAD_YIELDS)
            return
        sleep_while(counters + PUBLISHED, end)


@entry
def dismiss(counters_at: int) -> None:
    """Send the helpers home. Changing `PUBLISHED` keeps one that is about to sleep from missing the call."""
    counters = addresses(counters_at)
    increase(counters + CLOSED, 1)
    increase(counters + PUBLISHED, -1)
    wake_all(counters + PUBLISHED)
