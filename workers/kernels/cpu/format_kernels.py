"""The kernels that read quantised weights. Each is compiled for a format when a model first has that format.

A product multiplies a block of rows by one panel, and leaves the sums at the start of the scratch space. It unpacks a
slice of the panel into the first-level cache, and passes all tiles of rows over that, while they fetch the next slice.
A single tile of integers, or a single row of float32, reads the packed bytes directly. Either way the order of the
sums is the same, so a row's result does not depend on how many others there are.
"""

from functools import cache
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types

from kvcache.dtype import DType
from workers.kernels.cpu.integer_tile import INTEGER_ROWS, ROW_UNIT_BYTES, WIDE_HALF_BYTES, multiply_unit, widen_unit
from workers.kernels.cpu.jit import Compiled, compile_to_address, kernel
from workers.kernels.cpu.linear import SUMS_BYTES
from workers.kernels.cpu.quant_layout import CHUNK_UNITS, LINE_BYTES, STRAND_BYTES
from workers.kernels.cpu.simd import (
    F32,
    FLOATS,
    I64,
    LANES,
    WORDS,
    Lowering,
    Pointer,
    PointerType,
    address_of,
    broadcast,
    call,
    floats,
    load,
    operands,
    per_word,
    prefetch,
    primitive,
    read,
    rounded_bits,
    splat,
    store,
    write,
)
from workers.kernels.cpu.tape import INSTRUCTION, Instruction
from workers.kernels.cpu.tile import (
    COLUMNS,
    Tile,
    accumulate,
    add_stored,
    by_heights,
    by_rows,
    next_tile_rows,
    store_tile,
    tile_columns,
)
from workers.kernels.cpu.unpack import STEPS, Format, FormatType, PackedUnit, half_block_bytes, strands, units_per_block
from workers.model.quantisation import UNIT, QuantFormat

INTEGER_SLICE_UNITS = 16
FLOAT_SLICE_UNITS = 4
"""An unpacked slice takes 20 KiB as integers, and 16 KiB as float32."""

SCRATCH_BYTES = SUMS_BYTES + 2 * WIDE_HALF_BYTES * INTEGER_SLICE_UNITS

PREFETCH_UNITS = 16
"""How far ahead of the unpacking the weights are fetched."""

_STRANDS_PER_PASS = 4


class _Panel(NamedTuple):
    codes: int  # the address of the whole matrix's
    first_unit: int
    terms: int  # an address
    units: int


class _Place(NamedTuple):
    """What `PackedUnit` needs to find a unit."""

    codes: int
    terms: int
    unit_in_block: int


@kernel
def _find_panel(kind: Format, op: Instruction, index: int) -> _Panel:
    """Find a panel. In a MoE layer, `index` counts on through the panels of all experts."""
    units = op.depth // UNIT
    record = index // op.panels * op.expert_bytes
    blocks = -(-units // units_per_block(kind))
    return _Panel(
        codes=op.weights + record,
        first_unit=index % op.panels * units,
        terms=op.terms + record + index % op.panels * blocks * 2 * half_block_bytes(kind),
        units=units,
    )


@kernel
def _find_unit(kind: Format, panel: _Panel, unit: int, half: int) -> _Place:
    number = panel.first_unit + unit
    strand = number // CHUNK_UNITS * strands(kind) + half
    return _Place(
        codes=panel.codes + strand * STRAND_BYTES + number % CHUNK_UNITS * LINE_BYTES,
        terms=panel.terms + (unit // units_per_block(kind) * 2 + half) * half_block_bytes(kind),
        unit_in_block=unit % units_per_block(kind),
    )


@kernel
def _prefetch_terms(kind: Format, panel: _Panel, unit: int) -> None:
    """Fetch a unit's share of its block's terms."""
    share = -(-2 * half_block_bytes(kind) // units_per_block(kind))
    for start in range(0, share, LINE_BYTES):
        prefetch(panel.terms + unit * 2 * half_block_bytes(kind) // units_per_block(kind) + start)


@kernel
def _prefetch_unit(kind: Format, panel: _Panel, unit: int) -> None:
    codes = _find_unit(kind, panel, unit, half=0).codes
    for strand in range(strands(kind)):
        prefetch(codes + strand * STRAND_BYTES)
    _prefetch_terms(kind, panel, unit)


@kernel
def _prefetch_for_pass(kind: Format, panel: _Panel, unit: int, index: int) -> None:
    """Fetch the part of a unit that falls to pass number `index` over a slice."""
    if index * _STRANDS_PER_PASS < strands(kind):
        codes = _find_unit(kind, panel, unit, half=0).codes + index * _STRANDS_PER_PASS * STRAND_BYTES
        for strand in range(_STRANDS_PER_PASS):
            prefetch(codes + strand * STRAND_BYTES)
        if index == 0:
            _prefetch_terms(kind, panel, unit)


@by_heights(lowest=1, highest=INTEGER_ROWS)
def _multiply_packed(zeros: Tile, kind: Format, panel: _Panel, inputs: int, stride: int, sums: Pointer) -> None:
    """Multiply one tile of rows by a whole panel, as it is packed."""
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = zeros
        for unit in range(panel.units):
            _prefetch_unit(kind, panel, unit + PREFETCH_UNITS)
            place = _find_unit(kind, panel, unit, half=column // LANES)
            tile = multiply_unit(tile, kind, place, inputs + unit * ROW_UNIT_BYTES, stride)
        store_tile(tile, sums + column, COLUMNS)


class _WidenedSlice(NamedTuple):
    """Some units of a panel, and where they lie unpacked."""

    panel: _Panel
    start: int
    stop: int
    unpacked: int


@by_heights(lowest=INTEGER_ROWS // 2, highest=INTEGER_ROWS)
def _multiply_widened(
    zeros: Tile, kind: Format, weights: _WidenedSlice, index: int, inputs: int, stride: int, sums: Pointer
) -> None:
    """Multiply tile number `index` by a slice, and add that to the `sums` of the slices before it."""
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = add_stored(zeros, sums + column, COLUMNS) if weights.start else zeros
        unpacked = weights.unpacked + column // LANES * WIDE_HALF_BYTES
        for unit in range(weights.start, weights.stop):
            _prefetch_for_pass(kind, weights.panel, unit + PREFETCH_UNITS, index)
            tile = multiply_unit(tile, kind, unpacked, inputs + unit * ROW_UNIT_BYTES, stride)
            unpacked += 2 * WIDE_HALF_BYTES
        store_tile(tile, sums + column, COLUMNS)


def multiply_integers(kind: Format, op: Instruction, index: int, first_row: int, rows: int, scratch: Pointer) -> None:
    """Multiply rows of rounded activations by panel number `index`."""
    panel = _find_panel(kind, op, index)
    inputs = op.source + first_row * op.source_stride
    sums = floats(address_of(scratch))
    if rows <= INTEGER_ROWS:
        _multiply_packed(rows, kind, panel, inputs, op.source_stride, sums)
        return
    unpacked = address_of(scratch) + SUMS_BYTES
    slices = -(-panel.units // INTEGER_SLICE_UNITS)
    tiles = -(-rows // INTEGER_ROWS)
    for number in range(slices):
        weights = _WidenedSlice(panel, panel.units * number // slices, panel.units * (number + 1) // slices, unpacked)
        for unit in range(weights.start, weights.stop):
            target = unpacked + (unit - weights.start) * 2 * WIDE_HALF_BYTES
            widen_unit(kind, _find_unit(kind, panel, unit, half=0), target)
        for tile in range(tiles):
            row = rows * tile // tiles
            count = rows * (tile + 1) // tiles - row
            tile_inputs = inputs + row * op.source_stride
            _multiply_widened(count, kind, weights, tile, tile_inputs, op.source_stride, sums + row * COLUMNS)


@primitive
def _dequantise_unit(kind: FormatType, place: types.Type, target: PointerType) -> Lowering:
    """Write a unit's weights as [word, column], in float32 or in pairs of bfloat16, as `accumulate` reads them."""

    def emit(builder: ir.IRBuilder, _: ir.Value, place: ir.Value, address: ir.Value) -> None:
        unit = PackedUnit(builder, kind.packing, place)
        for half in range(2):
            words = [weights for step in range(STEPS) for weights in unit.weights(half, step)]
            if target.is_bfloat16:
                bits = [rounded_bits(builder, each) for each in words]
                words = [builder.or_(bits[i], builder.shl(bits[i + 1], WORDS(16))) for i in range(0, UNIT, 2)]
            for index, word in enumerate(words):
                write(builder, builder.add(address, I64((2 * index + half) * LINE_BYTES)), word)

    return types.void, emit


@by_rows
def _multiply_dequantised(
    zeros: Tile, weights: Pointer, count: int, is_first: bool, inputs: Pointer, stride: int, sums: Pointer
) -> None:
    """Multiply one tile of rows by the weights of `count` inputs, and add that to the `sums` of those before.

    In float32 the even inputs come first and then the odd ones, since a single row needs two chains of sums.
    """
    pack = per_word(weights)
    for column in range(0, COLUMNS, tile_columns(zeros)):
        for first in range(0, 2, pack):
            tile = zeros
            for i in range(first, count, 2):
                left = weights + (i * COLUMNS + column * pack)
                tile = accumulate(tile, inputs + i, stride, left, left + LANES * pack)
            if first or not is_first:
                tile = add_stored(tile, sums + column, COLUMNS)
            store_tile(tile, sums + column, COLUMNS)


@primitive
def _unit_times_row(chains: types.UniTuple, kind: FormatType, place: types.Type, inputs: PointerType) -> Lowering:
    """Add the products of one half of a unit with a float32 row. The weights never leave the registers.

    `chains` are the sums of the even and of the odd inputs. Two chains hide an FMA's latency.
    """

    def emit(builder: ir.IRBuilder, sums: ir.Value, _: ir.Value, place: ir.Value, inputs: ir.Value) -> ir.Value:
        unit = PackedUnit(builder, kind.packing, place)
        for step in range(STEPS):
            for i, weights in enumerate(unit.weights(half=0, step=step), start=4 * step):
                value = broadcast(builder, read(builder, builder.add(inputs, I64(4 * i)), F32))
                added = call(builder, "llvm.fma.v16f32", FLOATS, weights, value, builder.extract_value(sums, i % 2))
                sums = builder.insert_value(sums, added, i % 2)
        return sums

    return chains, emit


@kernel
def _multiply_one_row(kind: Format, panel: _Panel, inputs: Pointer, sums: Pointer) -> None:
    """Multiply one float32 row by a whole panel, as it is packed. It adds slice by slice, as several rows do."""
    store(sums, splat(0.0))
    store(sums + LANES, splat(0.0))
    for start in range(0, panel.units, FLOAT_SLICE_UNITS):
        left = right = (splat(0.0), splat(0.0))
        for unit in range(start, min(panel.units, start + FLOAT_SLICE_UNITS)):
            _prefetch_unit(kind, panel, unit + PREFETCH_UNITS)
            left = _unit_times_row(left, kind, _find_unit(kind, panel, unit, half=0), inputs + unit * UNIT)
            right = _unit_times_row(right, kind, _find_unit(kind, panel, unit, half=1), inputs + unit * UNIT)
        store(sums, load(sums) + left[0] + left[1])
        store(sums + LANES, load(sums + LANES) + right[0] + right[1])


def multiply_floats(kind: Format, op: Instruction, index: int, first_row: int, rows: int, scratch: Pointer) -> None:
    """Multiply rows of `operands` by panel number `index`, dequantised to the same type."""
    panel = _find_panel(kind, op, index)
    weights = operands(address_of(scratch) + SUMS_BYTES, scratch)
    if rows == 1 and per_word(weights) == 1:
        _multiply_one_row(kind, panel, floats(op.source) + first_row * op.source_stride, floats(address_of(scratch)))
        return
    for start in range(0, panel.units, FLOAT_SLICE_UNITS):
        units = min(FLOAT_SLICE_UNITS, panel.units - start)
        for unit in range(units):
            _prefetch_unit(kind, panel, start + unit + PREFETCH_UNITS)
            _dequantise_unit(kind, _find_unit(kind, panel, start + unit, half=0), weights + unit * UNIT * COLUMNS)
        row = 0
        while row < rows:
            count = next_tile_rows(rows - row)
            inputs = operands(op.source, scratch) + ((first_row + row) * op.source_stride + start * UNIT)
            sums = floats(address_of(scratch)) + row * COLUMNS
            _multiply_dequantised(count, weights, units * UNIT, start == 0, inputs, op.source_stride, sums)
            row += count


def read_row(kind: Format, op: Instruction, index: int, column: int, target: int, scratch: Pointer) -> None:
    """Write the weights of one column of a panel to the address `target`, in float32: an embedding's row."""
    panel = _find_panel(kind, op, index)
    weights = floats(address_of(scratch))
    for unit in range(panel.units):
        _dequantise_unit(kind, _find_unit(kind, panel, unit, half=0), weights)
        for i in range(UNIT):
            store(floats(target) + (unit * UNIT + i), weights[i * COLUMNS + column])


@cache
def address_for(function: Compiled, packing: QuantFormat, dtype: DType) -> int:
    """Compile one of the three kernels here, or read it from disk, and return its address for `call_kernel`."""
    scratch = PointerType(types.uint16 if dtype is DType.BFLOAT16 else types.float32)
    number = types.int64
    return compile_to_address(
        function, FormatType(packing), numba.from_dtype(INSTRUCTION), number, number, number, scratch
    )
