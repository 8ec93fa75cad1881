"""The register tile at the heart of every matrix product, in linear layers and in attention alike.

A tile is the running sums of a few rows and 32 columns. AVX2 has too few registers for more than two such rows, so
there a taller tile has 16 columns, and a product takes two passes.

Operands are read in 32-bit words, each holding one float32 or two bfloat16 that are neighbours along the summed
dimension. A processor without bfloat16 dot products widens the columns' words once for all rows, and its rows are
float32 from the start.
"""

from collections.abc import Callable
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
    read_floats,
    write,
)

COLUMNS = 2 * LANES
HAS_AVX512 = "avx512f" in cpu_features()
ROWS = 8 if HAS_AVX512 else 6
"""The most rows whose sums, together with one step's operands, fit in the registers."""

WIDE_ROWS = 8 if HAS_AVX512 else 2
"""The most rows of a tile that has all `COLUMNS`."""

Tile = Any


class TileType(types.Type):
    """The numba type of a tile: one, two or four vectors of sums for each row."""

    def __init__(self, rows: int, vectors: int | None = None) -> None:
        self.rows = rows
        self.vectors = vectors or (2 if rows <= WIDE_ROWS else 1)
        self.sums = ir.ArrayType(FLOATS, self.vectors * rows)
        super().__init__(f"Tile({rows}, {self.vectors})")

    @property
    def key(self) -> tuple[int, int]:
        return self.rows, self.vectors


register_model(TileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.sums))


_PAIRS = ir.VectorType(BFloat(), 2 * LANES)


def _multiply_add(builder: ir.IRBuilder, is_bfloat16: bool, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if is_bfloat16:
        pairs = (builder.bitcast(words, _PAIRS) for words in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return call(builder, "llvm.fma.v16f32", FLOATS, builder.bitcast(a, FLOATS), builder.bitcast(b, FLOATS), sums)


def _read_widened(builder: ir.IRBuilder, address: ir.Value, second: int) -> ir.Value:
    """Read the first or the second bfloat16 of each word as float32."""
    words = read(builder, address, WORDS)
    if not second:
        return builder.shl(words, WORDS(16))
    return builder.and_(words, broadcast(builder, _hidden(builder, I32(-0x10000))))


def _hidden(builder: ir.IRBuilder, constant: ir.Value) -> ir.Value:
    """Keep a constant's value from the compiler.

    It turns an `and` with a known mask into a blend, which competes with the FMAs for their ports and costs a fifth.
    """
    with builder.goto_entry_block():
        hidden = builder.asm(ir.FunctionType(constant.type, [constant.type]), "", "=r,0", [constant], side_effect=False)
    hidden.attributes.add("readnone")  # so that all its uses share one register
    return hidden


def _pinned_avx512(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """Do as `simd.pinned`, in one AVX-512 register. The compiler would load several steps' operands, and spill them."""
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0", [sums], side_effect=True)


def _vector_address(builder: ir.IRBuilder, tile: TileType, address: ir.Value, stride: ir.Value, index: int) -> ir.Value:
    """Return where one of a tile's vectors lies in float32 rows that are `stride` elements apart."""
    row, half = divmod(index, tile.vectors)
    return builder.add(builder.add(address, builder.mul(stride, I64(4 * row))), I64(4 * half * LANES))


@primitive
def tile_columns(tile: TileType) -> Lowering:
    return types.int64, lambda builder, _: I64(tile.vectors * LANES)


@primitive
def accumulate(
    tile: TileType, inputs: PointerType, stride: types.Type, left: PointerType, right: PointerType
) -> Lowering:
    """Add 16 words at `left` and at `right`, times the matching elements of each row at `inputs`.

    The rows are `operands`, and lie `stride` elements apart. A tile of 16 columns does not read `right`, and
    one of 64 reads 32 words at each.
    """
    assert HAS_BFLOAT or not inputs.is_bfloat16
    widening = left.is_bfloat16 and not inputs.is_bfloat16
    is_pinned = HAS_AVX512 and not left.is_bfloat16

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value, *halves: ir.Value) -> ir.Value:
        if tile.vectors == 4:
            halves = tuple(builder.add(half, I64(offset)) for half in halves for offset in (0, 4 * LANES))
        for part in range(1 + widening):
            columns = [
                _read_widened(builder, half, part) if widening else read(builder, half, WORDS)
                for half in halves[: tile.vectors]
            ]
            if widening:
                keep_order(builder)
            for row in range(tile.rows):
                start = builder.add(address, builder.mul(stride, I64(row * inputs.element.bitwidth // 8)))
                word = broadcast(builder, read(builder, builder.add(start, I64(4 * part)), I32))
                for index, column in enumerate(columns, tile.vectors * row):
                    added = _multiply_add(builder, inputs.is_bfloat16, builder.extract_value(sums, index), word, column)
                    sums = builder.insert_value(sums, _pinned_avx512(builder, added) if is_pinned else added, index)
        return sums

    return tile, emit


@primitive
def accumulate_lanes(
    tile: TileType, inputs: PointerType, stride: types.Type, left: PointerType, right: PointerType
) -> Lowering:
    """Add 16 words of each row, times the elements at `left` and at `right`. These are parts of dot products."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value, *halves: ir.Value) -> ir.Value:
        columns = [
            read(builder, half, WORDS) if inputs.is_bfloat16 else read_floats(builder, left, half, FLOATS)
            for half in halves[: tile.vectors]
        ]
        for row in range(tile.rows):
            start = builder.add(address, builder.mul(stride, I64(row * inputs.element.bitwidth // 8)))
            words = read(builder, start, WORDS)
            for index, column in enumerate(columns, tile.vectors * row):
                added = _multiply_add(builder, inputs.is_bfloat16, builder.extract_value(sums, index), words, column)
                sums = builder.insert_value(sums, added, index)
        return sums

    return tile, emit


@primitive
def transpose(
    source: PointerType, source_stride: types.Type, target: PointerType, target_stride: types.Type
) -> Lowering:
    """Copy 16 by 16 float32, so that rows become columns. Each of four rounds interleaves the rows' two halves."""

    def emit(
        builder: ir.IRBuilder, source: ir.Value, source_stride: ir.Value, target: ir.Value, stride: ir.Value
    ) -> None:
        rows = [
            read(builder, builder.add(source, builder.mul(source_stride, I64(4 * row))), FLOATS) for row in range(LANES)
        ]
        half = LANES // 2
        orders = [WORDS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[row], rows[half + row], order) for row in range(half) for order in orders
            ]
        for row, vector in enumerate(rows):
            write(builder, builder.add(target, builder.mul(stride, I64(4 * row))), vector)

    return types.void, emit


def keep_order(builder: ir.IRBuilder) -> None:
    """Stop the compiler from moving or merging reads across this point. It would spill the sums to make room."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@primitive
def store_tile(tile: TileType, target: PointerType, stride: types.Type) -> Lowering:
    """Write every row of the tile as float32."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value) -> None:
        for index in range(tile.vectors * tile.rows):
            write(builder, _vector_address(builder, tile, address, stride, index), builder.extract_value(sums, index))

    return types.void, emit


@primitive
def add_stored(tile: TileType, source: PointerType, stride: types.Type) -> Lowering:
    """Return the tile plus one that `store_tile` has written."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, address: ir.Value, stride: ir.Value) -> ir.Value:
        for index in range(tile.vectors * tile.rows):
            stored = read(builder, _vector_address(builder, tile, address, stride, index), FLOATS)
            sums = builder.insert_value(sums, builder.fadd(builder.extract_value(sums, index), stored), index)
        return sums

    return tile, emit


def zeros_of(rows: int, vectors: int | None = None) -> Compiled:
    """Make the primitive that returns a tile of zeros."""
    kind = TileType(rows, vectors)
    return primitive(lambda: (kind, lambda builder: ir.Constant(kind.sums, None)))


def by_heights(lowest: int, highest: int, vectors: int | None = None) -> Callable[[Compiled], Compiled]:
    """Return a decorator that turns `function(zeros, ...)` into `function(rows, ...)`, compiled for each height.

    The result takes positional arguments only, since numba cannot forward keywords.
    """
    heights = (min(max(rows, lowest), highest) for rows in range(1, 9))
    one, two, three, four, five, six, seven, eight = (zeros_of(rows, vectors) for rows in heights)

    def decorate(function: Compiled) -> Compiled:
        sized = kernel(function)

        def choose(rows: int, *arguments: Any) -> None:
            rows = min(max(rows, lowest), highest)  # The compiler then drops the branches for other heights.
            if rows == 1:
                sized(one(), *arguments)
            elif rows == 2:
                sized(two(), *arguments)
            elif rows == 3:
                sized(three(), *arguments)
            elif rows == 4:
                sized(four(), *arguments)
            elif rows == 5:
                sized(five(), *arguments)
            elif rows == 6:
                sized(six(), *arguments)
            elif rows == 7:
                sized(seven(), *arguments)
            else:
                sized(eight(), *arguments)

        choose.__qualname__ = f"{function.__qualname__}_by_rows"  # Code from the disk is linked by its name.
        return kernel(choose)

    return decorate


by_rows = by_heights(lowest=1, highest=ROWS)


@kernel
def next_tile_rows(rows_left: int) -> int:
    """Return the height of the next tile. The last ones share their rows evenly, since a low tile wastes the FMAs."""
    if rows_left <= ROWS:
        return rows_left
    if rows_left <= 2 * ROWS:
        return (rows_left + 1) // 2
    return ROWS
