"""The register tile at the heart of every matrix product, in linear layers and in attention alike.

A tile is the running sums of a few rows and 32 columns. Its operands are read in 32-bit words, each holding one
float32 or two bfloat16 that are neighbours along the summed dimension. A processor without bfloat16 dot products
widens the columns' words once for all rows, and its rows are float32 from the start.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from workers.cpu_info import cpu_features
from workers.kernels.cpu.jit import Compiled, kernel
from workers.kernels.cpu.simd import (
    FLOATS,
    HAS_BFLOAT,
    I32,
    I64,
    LANES,
    WORDS,
    BFloat,
    Lowering,
    PointerType,
    broadcast,
    call,
    primitive,
    read,
    write,
)

COLUMNS = 2 * LANES
ROWS = 8 if "avx512f" in cpu_features() else 2
"""The most rows whose sums, together with one step's operands, fit in the registers."""

Tile = Any


class TileType(types.Type):
    """The numba type of a tile: two vectors of sums for each row."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.sums = ir.ArrayType(FLOATS, 2 * rows)
        super().__init__(f"Tile({rows})")

    @property
    def key(self) -> int:
        return self.rows


register_model(TileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.sums))


_PAIRS = ir.VectorType(BFloat(), 2 * LANES)


def _multiply_add(builder: ir.IRBuilder, is_bfloat16: bool, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if is_bfloat16:
        pairs = (builder.bitcast(words, _PAIRS) for words in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return call(builder, "llvm.fma.v16f32", FLOATS, builder.bitcast(a, FLOATS), builder.bitcast(b, FLOATS), sums)


def _widen(builder: ir.IRBuilder, words: ir.Value, second: int) -> ir.Value:
    """Return the first or the second bfloat16 of each word as float32."""
    return builder.and_(words, WORDS(-0x10000)) if second else builder.shl(words, WORDS(16))


def _row_address(
    builder: ir.IRBuilder, pointer: PointerType, address: ir.Value, stride: ir.Value, row: int
) -> ir.Value:
    return builder.add(address, builder.mul(stride, I64(row * pointer.element.bitwidth // 8)))


@primitive
def accumulate(
    tile: TileType, inputs: PointerType, stride: types.Type, left: PointerType, right: PointerType
) -> Lowering:
    """Add 16 words at `left` and at `right`, times the matching elements of each row at `inputs`.

    The rows are `operands`, and lie `stride` elements apart.
    """
    assert HAS_BFLOAT or not inputs.is_bfloat16
    widening = left.is_bfloat16 and not inputs.is_bfloat16

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value, *halves: ir.Value) -> ir.Value:
        words = [read(builder, half, WORDS) for half in halves]
        for part in range(1 + widening):
            columns = [_widen(builder, half, part) for half in words] if widening else words
            for row in range(tile.rows):
                element = builder.add(_row_address(builder, inputs, address, stride, row), I64(4 * part))
                word = broadcast(builder, read(builder, element, I32))
                for index, column in enumerate(columns, 2 * row):
                    added = _multiply_add(builder, inputs.is_bfloat16, builder.extract_value(sums, index), word, column)
                    sums = builder.insert_value(sums, added, index)
        return sums

    return tile, emit


@primitive
def store_tile(tile: TileType, target: PointerType, stride: types.Type) -> Lowering:
    """Write every row of the tile as float32."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value) -> None:
        for index in range(2 * tile.rows):
            row = _row_address(builder, target, address, stride, index // 2)
            write(builder, builder.add(row, I64(index % 2 * LANES * 4)), builder.extract_value(sums, index))

    return types.void, emit


def _zeros(rows: int) -> Compiled:
    """Make the primitive that returns a tile of zeros."""
    kind = TileType(min(rows, ROWS))
    return primitive(lambda: (kind, lambda builder: ir.Constant(kind.sums, None)))


_one_row = _zeros(1)
_four_rows = _zeros(4)
_all_rows = _zeros(ROWS)


def by_rows(function: Compiled) -> Compiled:
    """Turn `function(zeros, ...)` into `function(rows, ...)`, compiled for several heights of tile.

    The tile may be taller than `rows`, up to `ROWS`: those further rows must be safe to read and to write.
    The result takes positional arguments only, since numba cannot forward keywords.
    """
    sized = kernel(function)

    @kernel
    def choose(rows: int, *arguments: Any) -> None:
        if rows == 1:
            sized(_one_row(), *arguments)
        elif rows <= 4:
            sized(_four_rows(), *arguments)
        else:
            sized(_all_rows(), *arguments)

    return choose
