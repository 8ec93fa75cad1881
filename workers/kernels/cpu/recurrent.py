"""The tasks of a Gated DeltaNet layer's two instructions, CONVOLVE and DELTA_RULE.

A task is one head of one request, since a request's segments must run in order. The tasks of one head are adjacent, so
that every thread gets a share of a long prompt. The interpreter calls the kernels through the address in `op.kernel`,
so a model without recurrent layers never waits for them to compile.
"""

from functools import cache

import numba
from llvmlite import ir
from numba import types

from workers.kernels.cpu import convolution, delta_rule
from workers.kernels.cpu.jit import compile_to_address, kernel
from workers.kernels.cpu.simd import Lowering, Pointer, PointerType, addresses, integers, primitive, store
from workers.kernels.cpu.tape import INSTRUCTION, STEP, Instruction, Opcode, StepRecord


@kernel
def plan(step: StepRecord) -> None:
    """List the first row of each request in `step.requests`, and then the end of the last."""
    table_starts = integers(step.table_starts)
    count = 0
    for row in range(step.rows):
        if row == 0 or table_starts[row] != table_starts[row - 1]:
            store(addresses(step.requests) + count, row)
            count += 1
    store(addresses(step.requests) + count, step.rows)
    step.request_count = count


@kernel
def count_tasks(op: Instruction, step: StepRecord) -> int:
    """Count the tasks. Both instructions run over the value heads, and CONVOLVE over the query and key heads too."""
    heads = 2 * op.key_heads + op.count if op.opcode == Opcode.CONVOLVE else op.count
    return heads * step.request_count


def run_recurrent_task(op: Instruction, step: StepRecord, task: int, scratch: Pointer) -> None:
    head = task // step.request_count
    rows = addresses(step.requests) + task % step.request_count
    if op.opcode == Opcode.CONVOLVE:
        convolution.run(op, step, head, start=rows[0], stop=rows[1])
    else:
        delta_rule.run(op, step, head, start=rows[0], stop=rows[1], scratch=scratch)


@cache
def kernel_address(has_bfloat16_outputs: bool) -> int:
    """Compile `run_recurrent_task`, or read it from disk, and return its address for `call_kernel`."""
    scratch = PointerType(types.uint16 if has_bfloat16_outputs else types.float32)
    records = (numba.from_dtype(INSTRUCTION), numba.from_dtype(STEP))
    return compile_to_address(run_recurrent_task, *records, types.int64, scratch)


@primitive
def call_kernel(
    address: types.Type, op: types.Type, step: types.Type, task: types.Type, scratch: PointerType
) -> Lowering:
    def emit(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)

    return types.void, emit
