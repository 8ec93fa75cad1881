"""The compiled loop that runs a tape on several threads.

Each instruction is cut into tasks, and each thread has a range of them. It works through that range in order, so that
it can prefetch what comes next, and it counts its claims in a word of its own, so that threads do not contend. A thread
that has finished steals from the others' ranges. When another process takes a core, the remaining threads therefore do
its share. An instruction starts when all tasks of the one before it are done.

The instructions of all steps are numbered in one sequence, and a claim names its instruction. So a thread that wakes
late can claim nothing that is over.
"""

from typing import Any

from numpy.typing import NDArray

from workers.kernels.cpu import (
    all_reduce,
    attention,
    attention_plan,
    kv_write,
    linear,
    lora,
    moe,
    quantised,
    recurrent,
    rowwise,
    uncached_attention,
    wide_linear,
)
from workers.kernels.cpu.jit import entry, kernel
from workers.kernels.cpu.simd import Pointer, addresses, elements, floats, integers, operands, store
from workers.kernels.cpu.sync import (
    COUNTER_STRIDE,
    atomic_add,
    atomic_load,
    compare_and_swap,
    sleep_while,
    spin_until,
    still_holds,
    ticks,
    wait_until,
    wake_all,
)
from workers.kernels.cpu.tape import Instruction, Opcode, StepRecord

# The offsets of the counters that a team shares.
PUBLISHED = 0  # instructions that the leader has announced
FINISHED = COUNTER_STRIDE  # instructions that are finished, which is also the number of the present one
DONE = 2 * COUNTER_STRIDE  # finished tasks of the present instruction; a thread adds its own when it finds no more
CLOSED = 3 * COUNTER_STRIDE  # nonzero once the helpers must exit
TAPE_TICKS = 4 * COUNTER_STRIDE  # the time that the leader has spent in `work`
THREADS = 5 * COUNTER_STRIDE  # where the counters of each thread begin

# The offsets of one thread's counters.
CLAIMED = 0  # an instruction's number, above CLAIM_BITS that count the tasks taken from this thread's range
TICKS = COUNTER_STRIDE  # [opcode, sampled]: the time that it has spent on each kind of instruction
THREAD_SIZE = TICKS + -(-2 * len(Opcode) // COUNTER_STRIDE) * COUNTER_STRIDE
CLAIM_BITS = 20

NEIGHBOURS = 3
"""How many other threads' ranges a thread tries at once. It looks at the rest only if it has had to wait."""

THREAD_YIELDS = 100
"""How often a waiting thread yields its core before it naps."""

ROWS_PER_TASK = 4


def counters_size(threads: int) -> int:
    return THREADS + threads * THREAD_SIZE


@kernel
def _count_tasks(op: Instruction, step: StepRecord, example: Pointer) -> int:
    rows = step.sampled_rows if op.sampled else step.rows
    if op.opcode == Opcode.LINEAR and op.kernel:
        return quantised.count_tasks(op, rows, step.threads)
    if op.opcode == Opcode.LINEAR and wide_linear.suits(op, rows, step.threads, example):
        return wide_linear.count_tasks(op, rows, step.threads)
    if op.opcode == Opcode.LINEAR:
        return linear.count_tasks(op, rows, step.threads)
    if op.opcode == Opcode.WRITE_KV_CACHE:
        return step.span_count * op.kv_heads
    if op.opcode == Opcode.ATTEND:
        return step.item_count * op.kv_heads
    if op.opcode == Opcode.ATTEND_UNCACHED:
        return step.span_count * op.count
    if op.opcode == Opcode.CONVOLVE or op.opcode == Opcode.DELTA_RULE:
        return recurrent.count_tasks(op, step)
    if op.opcode == Opcode.LORA_SHRINK:
        return lora.count_tasks(op, step.threads)
    if op.opcode == Opcode.MOE_LINEAR:
        return moe.count_tasks(op)
    if op.opcode == Opcode.BARRIER or op.opcode == Opcode.MOE_SORT:
        return 1
    return -(-rows // ROWS_PER_TASK)


@kernel
def _run_task(op: Instruction, step: StepRecord, task: int, next_panel: int, scratch: Pointer) -> None:
    """Run one of an instruction's tasks with the kernel for its opcode."""
    rows = step.sampled_rows if op.sampled else step.rows
    if op.opcode == Opcode.LINEAR and op.kernel:
        quantised.run(op, rows, step.threads, task, scratch)
    elif op.opcode == Opcode.LINEAR and wide_linear.suits(op, rows, step.threads, scratch):
        wide_linear.run(op, rows, step.threads, task, scratch)
    elif op.opcode == Opcode.LINEAR:
        linear.run(op, rows, step.threads, task, next_panel, scratch)
    elif op.opcode == Opcode.WRITE_KV_CACHE:
        kv_write.write_kv_cache(op, step, task, scratch)
    elif op.opcode == Opcode.ATTEND:
        attention.attend(op, step, task, scratch)
    elif op.opcode == Opcode.ATTEND_UNCACHED:
        uncached_attention.attend(op, step, task, scratch)
    elif op.opcode == Opcode.CONVOLVE or op.opcode == Opcode.DELTA_RULE:
        recurrent.call_kernel(op.kernel, op, step, task, scratch)
    elif op.opcode == Opcode.LORA_SHRINK:
        lora.shrink(op, step.threads, task, scratch)
    elif op.opcode == Opcode.MOE_SORT:
        moe.sort(op, rows)
    elif op.opcode == Opcode.MOE_LINEAR:
        moe.multiply(op, task, scratch)
    elif op.opcode == Opcode.BARRIER:
        all_reduce.barrier(op)
    else:  # The other kernels work on one row at a time.
        for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
            if op.opcode == Opcode.NORM:
                rowwise.norm(op, row, target=operands(op.target, scratch))
            elif op.opcode == Opcode.NORM_RESIDUAL:
                rowwise.norm(op, row, target=floats(op.target))
            elif op.opcode == Opcode.PREPARE_HEADS:
                uncached_attention.prepare_heads(op, step, row)
            elif op.opcode == Opcode.ADD:
                rowwise.add(op, row)
            elif op.opcode == Opcode.SIGMOID_GATE and op.element_bytes == 4:
                rowwise.sigmoid_gate(op, row, target=floats(op.target))
            elif op.opcode == Opcode.SIGMOID_GATE:
                rowwise.sigmoid_gate(op, row, target=operands(op.target, scratch))
            elif op.opcode == Opcode.ALL_REDUCE:
                all_reduce.sum_parts(op, row)
            elif op.opcode == Opcode.EMBED:
                rowwise.embed(op, step, row, scratch)
            elif op.opcode == Opcode.MOE_CHOOSE:
                moe.choose(op, row)
            elif op.opcode == Opcode.MOE_DISPATCH:
                moe.dispatch(op, row, scratch)
            elif op.opcode == Opcode.MOE_COMBINE:
                moe.combine(op, row)
            elif op.opcode == Opcode.QUANTISE or op.opcode == Opcode.REORDER:
                if op.experts:
                    moe.prepare(op, row, scratch)
                else:
                    quantised.prepare_row(op, row, 0, scratch)
            elif op.opcode == Opcode.CAST:
                rowwise.copy(op, source_row=row, target=operands(op.target, scratch), target_row=row)
            else:  # COPY or SELECT_SAMPLED
                source_row = integers(step.sampled)[row] if op.opcode == Opcode.SELECT_SAMPLED else row
                rowwise.copy(op, source_row=source_row, target=floats(op.target), target_row=row)


@kernel
def _range_start(tasks: int, thread: int, threads: int) -> int:
    return -(-tasks * thread // threads)


@kernel
def _claim(claimed: Pointer, number: int, count: int) -> int:
    """Take the next of the `count` tasks in one range of instruction `number`. Return its place there, or -1."""
    while True:
        seen = atomic_load(claimed)
        taken = max(0, seen - (number << CLAIM_BITS))  # An earlier instruction gives 0, and a later one a huge number.
        if taken >= count:
            return -1
        if compare_and_swap(claimed, seen, (number << CLAIM_BITS) + taken + 1):
            return taken


@kernel
def _first_panel(op: Instruction, step: StepRecord, thread: int, example: Pointer) -> int:
    """Return the address of the first weights that a thread will need for a linear layer."""
    tasks = _count_tasks(op, step, example)
    return linear.panel_address(op, _range_start(tasks, thread, step.threads) % op.panels, example)


@kernel
def _can_skip(tape: NDArray[Any], step: StepRecord, index: int) -> bool:
    """Say whether an instruction is an idle one of LoRA's, which would only cost a barrier."""
    return bool(index < step.stop and tape[index].opcode == Opcode.LORA_SHRINK and lora.is_idle(tape[index]))


@kernel
def _run_instruction(
    tape: NDArray[Any], step: StepRecord, number: int, counters: Pointer, thread: int, scratch: Pointer
) -> None:
    """Do what this thread can of instruction `number`, and return once the team has finished it."""
    # A late thread may read these while the next step is being written. It finds that out before it uses them.
    index = number - step.numbered_from
    if not still_holds(counters + FINISHED, number):
        return
    op = tape[index]
    real_tasks = _count_tasks(op, step, scratch)
    if not still_holds(counters + FINISHED, number):
        return

    tasks = max(1, real_tasks)  # Someone must finish even an instruction that has nothing to do.
    threads = step.threads
    done = 0
    started = ticks()
    for distance in range(threads):
        owner = (thread + distance) % threads
        first = _range_start(tasks, owner, threads)
        count = _range_start(tasks, owner + 1, threads) - first
        while True:
            place = _claim(counters + (THREADS + owner * THREAD_SIZE + CLAIMED), number, count)
            if place < 0:
                break
            is_last_panel = op.opcode == Opcode.LINEAR and not op.kernel and place == count - 1
            next_panel = _first_panel(tape[op.next_linear], step, thread, scratch) if is_last_panel else 0
            if real_tasks:
                _run_task(op, step, first + place, next_panel, scratch)
            done += 1
        if distance == NEIGHBOURS or distance == threads - 1:
            if done:
                spent = counters + (THREADS + thread * THREAD_SIZE + TICKS + 2 * op.opcode + op.sampled)
                store(spent, spent[0] + ticks() - started)
                if atomic_add(counters + DONE, done) + done == tasks:
                    store(counters + DONE, 0)
                    atomic_add(counters + FINISHED, 2 if _can_skip(tape, step, index + 1) else 1)
            if spin_until(counters + FINISHED, number + 1):
                return
            done = 0
            started = ticks()
    wait_until(counters + FINISHED, number + 1, THREAD_YIELDS)


@entry
def work(tape: NDArray[Any], steps: NDArray[Any], counters_address: int, scratch: NDArray[Any], thread: int) -> None:
    """Run instructions together with the other threads of a team, all of which call this.

    Thread 0 leads: it publishes `steps[0]` and returns when that is done. A helper serves until `CLOSED` is set.
    """
    step = steps[0]
    counters = addresses(counters_address)
    started = ticks()
    if thread == 0:
        if step.start == 0 and step.page_size:
            attention_plan.plan(step)
        if step.start == 0 and step.uncached:
            uncached_attention.plan(step)
        if step.start == 0 and step.state_targets:
            recurrent.plan(step)
        step.numbered_from = counters[PUBLISHED] - step.start
        atomic_add(counters + PUBLISHED, step.stop - step.start)
        if step.threads > 1:
            wake_all(counters + PUBLISHED)
    while True:
        published = atomic_load(counters + PUBLISHED)
        number = atomic_load(counters + FINISHED)
        if atomic_load(counters + CLOSED):
            return
        if number < published:
            _run_instruction(tape, step, number, counters, thread, elements(scratch.ctypes.data, scratch))
        elif thread == 0:
            store(counters + TAPE_TICKS, counters[TAPE_TICKS] + ticks() - started)
            return
        else:
            sleep_while(counters + PUBLISHED, published)


@entry
def dismiss(counters_address: int) -> None:
    """Make the helpers exit. Changing `PUBLISHED` keeps one that is about to sleep from missing the wake-up."""
    counters = addresses(counters_address)
    atomic_add(counters + CLOSED, 1)
    atomic_add(counters + PUBLISHED, -1)
    wake_all(counters + PUBLISHED)
