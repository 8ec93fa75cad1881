"""Linear layers and embeddings over quantised weights: their tasks, and what comes before and after a format's kernel.

`op.kernel` is the address of one of `format_kernels`.
"""

from llvmlite import ir
from numba import types

from workers.kernels.cpu import linear
from workers.kernels.cpu.integer_tile import INTEGER_ROWS, ROW_UNIT_BYTES, quantise_unit, rounded_values
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import (
    I64,
    LANES,
    Lowering,
    Pointer,
    PointerType,
    address_of,
    floats,
    integers,
    load,
    move,
    operands,
    primitive,
    store,
)
from workers.kernels.cpu.tape import Instruction, Opcode
from workers.kernels.cpu.tile import COLUMNS
from workers.model.quantisation import UNIT

BLOCK_INPUTS = 384 << 10
"""The most activations in a block of rows. They must stay in the second-level cache while all panels pass them."""


@primitive
def call_kernel(
    address: types.Type, op: types.Type, index: types.Type, first: types.Type, second: types.Type, scratch: PointerType
) -> Lowering:
    """Call one of `format_kernels`. Its format is compiled in."""

    def emit(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64, *(argument.type for argument in arguments)])
        builder.call(builder.inttoptr(address, signature.as_pointer()), [I64(0), *arguments])

    return types.void, emit


@kernel
def _quantise_row(op: Instruction, row: int, example: Pointer) -> None:
    """Round a row of activations to 8 bits. With `op.remainders`, a second row holds what the rounding left over."""
    source = operands(op.source, example) + row * op.source_stride
    for unit in range(op.depth // UNIT):
        target = op.target + (1 + op.remainders) * row * op.target_stride + unit * ROW_UNIT_BYTES
        first = load(source + unit * UNIT)
        second = load(source + (unit * UNIT + LANES))
        quantise_unit(target, first, second, op.raised, op.groups)
        if op.remainders:
            first = first - rounded_values(target, 0)
            second = second - rounded_values(target, LANES)
            quantise_unit(target + op.target_stride, first, second, op.raised, op.groups)


@kernel
def _reorder_row(op: Instruction, row: int, expert: int, example: Pointer) -> None:
    """Put a row's activations in the order of the weights' columns, which is at `op.weights`, for each expert."""
    source = operands(op.source, example) + row * op.source_stride
    target = operands(op.target, example) + row * op.target_stride
    for i in range(op.width):
        move(target + i, source + integers(op.weights + expert * op.expert_bytes)[i])


@kernel
def prepare_row(op: Instruction, row: int, expert: int, example: Pointer) -> None:
    """Run QUANTISE or REORDER on one row."""
    if op.opcode == Opcode.QUANTISE:
        _quantise_row(op, row, example)
    else:
        _reorder_row(op, row, expert, example)


@kernel
def read_embedding(op: Instruction, token: int, target: Pointer, scratch: Pointer) -> None:
    call_kernel(op.kernel, op, token // COLUMNS, token % COLUMNS, address_of(target), scratch)


@kernel
def multiply_panel(op: Instruction, panel_index: int, first_row: int, rows: int, scratch: Pointer) -> None:
    """Multiply up to `linear.BLOCK_ROWS` rows by one panel, and store the results."""
    call_kernel(op.kernel, op, panel_index, (1 + op.remainders) * first_row, (1 + op.remainders) * rows, scratch)
    sums = floats(address_of(scratch))
    for row in range(rows if op.remainders else 0):
        for column in range(0, COLUMNS, LANES):
            rounded = sums + (2 * row * COLUMNS + column)
            store(sums + (row * COLUMNS + column), load(rounded) + load(rounded + COLUMNS))
    linear.epilogue(op, sums, COLUMNS, first_row=first_row, rows=rows, panel_index=panel_index, example=scratch)


@kernel
def _count_blocks(op: Instruction, rows: int, threads: int) -> int:
    """Return how many blocks the rows are cut into. Each unpacks the weights anew, so it has several tiles."""
    tiles = -(-rows // INTEGER_ROWS)
    most_tiles = max(4, min(linear.BLOCK_ROWS, BLOCK_INPUTS // op.depth) // (1 + op.remainders) // INTEGER_ROWS)
    wanted = min(-(-linear.TASKS_PER_THREAD * threads // op.panels), tiles // 4)
    return max(wanted, -(-tiles // most_tiles))


@kernel
def count_tasks(op: Instruction, rows: int, threads: int) -> int:
    return _count_blocks(op, rows, threads) * op.panels


@kernel
def run(op: Instruction, rows: int, threads: int, task: int, scratch: Pointer) -> None:
    """Run one task of a linear layer: one block of rows times one panel."""
    blocks = _count_blocks(op, rows, threads)
    block = task // op.panels
    tiles = -(-rows // INTEGER_ROWS)
    first_row = tiles * block // blocks * INTEGER_ROWS
    stop_row = min(rows, tiles * (block + 1) // blocks * INTEGER_ROWS)
    multiply_panel(op, task % op.panels, first_row=first_row, rows=stop_row - first_row, scratch=scratch)
