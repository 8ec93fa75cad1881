"""Integer dot products of quantised weights with activations that are rounded to 8 bits, by VNNI or else AVX2.

Each unit of a row's activations has a scale of its own, so a row's result does not depend on the other rows. A unit is
stored in `ROW_UNIT_BYTES`: its 32 signed bytes, and then four numbers that spare the inner loop some work.

The instructions multiply unsigned bytes by signed ones, so the weights' integers are raised by a constant. A sum starts
out lower by what that will add. It also starts at the bits of the float `_BIAS`, so that its own bits are the float
`_BIAS` + sum. One FMA then converts it and applies the activations' scale.
"""

from llvmlite import ir
from numba import types

from workers.cpu_info import cpu_features
from workers.kernels.cpu.quant_layout import LINE_BYTES, scales_per_unit
from workers.kernels.cpu.simd import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    Lowering,
    VectorType,
    broadcast,
    by_halves,
    call,
    pinned,
    primitive,
    read,
    write,
)
from workers.kernels.cpu.tile import TileType, keep_order
from workers.kernels.cpu.unpack import STEPS, FormatType, PackedUnit, integer_levels, integer_zero
from workers.model.quantisation import UNIT, QuantFormat

HAS_WIDE_VNNI = "avx512vnni" in cpu_features()
HAS_VNNI = HAS_WIDE_VNNI or "avxvnni" in cpu_features()

INTEGER_ROWS = 6 if HAS_WIDE_VNNI else 4
"""The most rows of a tile. Each has integer sums beside its float ones."""

# The places within a unit of activations.
_SCALE = UNIT
_SCALED_BIAS = UNIT + 4  # minus the scale times `_BIAS`
_FIRST_SUM = UNIT + 8  # the start of the first group's sum
_LAST = UNIT + 12  # that of the second group; if there is only one, the sum of the activations, for offsets
ROW_UNIT_BYTES = UNIT + 16

WIDE_HALF_BYTES = (STEPS + 2) * LINE_BYTES
"""One half of an unpacked unit: a line of integers for each step, the scales, and further scales or the offsets."""

_BIAS = 1.5 * 2**23
_BIAS_BITS = 0x4B400000
_LINE = ir.VectorType(I8, LINE_BYTES)
_SHORTS = ir.VectorType(I16, 2 * LANES)


def _is_signed(packing: QuantFormat) -> bool:
    """Say whether the integers go without the constant, since AVX2's sums of pairs would overflow with it."""
    return not HAS_VNNI and max(integer_levels(packing)) + integer_zero(packing) > 128


def _centre(packing: QuantFormat) -> int:
    """Return the constant that is taken off the unsigned bytes to make signed ones."""
    return 128 if _is_signed(packing) else 0


def raised_by(packing: QuantFormat) -> int:
    """Return the constant by which the dot products take the weights' integers to be greater."""
    return integer_zero(packing) - _centre(packing)


@primitive
def quantise_unit(
    target: types.Type, first: VectorType, second: VectorType, raised: types.Type, groups: types.Type
) -> Lowering:
    """Round 32 activations to bytes, for weights that are `raised_by` so much and have 1 or 2 `groups` in a unit."""

    def emit(
        builder: ir.IRBuilder, target: ir.Value, first: ir.Value, second: ir.Value, raised: ir.Value, groups: ir.Value
    ) -> None:
        def put(place: int, value: ir.Value) -> None:
            write(builder, builder.add(target, I64(place)), value)

        # Compared as integers, NaN is the largest magnitude, so it reaches the result by way of the scale.
        magnitudes = [builder.and_(builder.bitcast(each, WORDS), WORDS(0x7FFFFFFF)) for each in (first, second)]
        largest = call(builder, "llvm.umax.v16i32", WORDS, *magnitudes)
        largest = builder.bitcast(call(builder, "llvm.vector.reduce.umax.v16i32", I32, largest), F32)
        scale = builder.fadd(builder.fmul(largest, F32(1 / 127)), F32(2.0**-100))
        # Without its last two bits, the scale's product with `_BIAS` is exact.
        scale = builder.bitcast(builder.and_(builder.bitcast(scale, I32), I32(-4)), F32)
        inverse = broadcast(builder, builder.fdiv(F32(1.0), scale))
        sums = []
        for place, values in ((0, first), (LANES, second)):
            biased = builder.bitcast(call(builder, "llvm.fma.v16f32", FLOATS, values, inverse, FLOATS(_BIAS)), WORDS)
            rounded = builder.sub(biased, WORDS(_BIAS_BITS))
            put(place, builder.trunc(rounded, BYTES))
            sums.append(call(builder, "llvm.vector.reduce.add.v16i32", I32, rounded))

        def start(of_sum: ir.Value) -> ir.Value:
            return builder.sub(I32(_BIAS_BITS), builder.mul(of_sum, builder.trunc(raised, I32)))

        total = builder.add(*sums)
        is_whole = builder.icmp_signed("==", groups, I64(1))
        scaled_total = builder.bitcast(builder.fmul(builder.sitofp(total, F32), scale), I32)
        put(_SCALE, scale)
        put(_SCALED_BIAS, builder.fmul(scale, F32(-_BIAS)))
        put(_FIRST_SUM, start(builder.select(is_whole, total, sums[0])))
        put(_LAST, builder.select(is_whole, scaled_total, start(sums[1])))

    return types.void, emit


@primitive
def rounded_values(unit: types.Type, place: types.Type) -> Lowering:
    """Return the values that 16 of the bytes of `quantise_unit` stand for."""

    def emit(builder: ir.IRBuilder, unit: ir.Value, place: ir.Value) -> ir.Value:
        scale = broadcast(builder, read(builder, builder.add(unit, I64(_SCALE)), F32))
        return builder.fmul(builder.sitofp(read(builder, builder.add(unit, place), BYTES), FLOATS), scale)

    return VECTOR, emit


class _IntegerUnit(PackedUnit):
    """A packed unit whose integers are as this processor's dot products take them."""

    def levels(self, half: int, step: int) -> ir.Value:
        levels = super().levels(half, step)
        return self._builder.xor(levels, WORDS(-0x7F7F7F80)) if _is_signed(self._packing) else levels  # 0x80 a byte


class _WideUnit:
    """Emits the reads of a unit that `widen_unit` has written."""

    def __init__(self, builder: ir.IRBuilder, packing: QuantFormat, address: ir.Value) -> None:
        self._builder = builder
        self._has_offsets = packing.has_offsets or packing.has_zero_points
        self._address = address

    def line(self, half: int, index: int) -> ir.Value:
        return self._builder.add(self._address, I64(half * WIDE_HALF_BYTES + index * LINE_BYTES))

    def levels(self, half: int, step: int) -> ir.Value:
        return read(self._builder, self.line(half, step), WORDS)

    def scale(self, half: int, group: int) -> ir.Value:
        return read(self._builder, self.line(half, STEPS + group), FLOATS)

    def offset(self, half: int) -> ir.Value | None:
        return self.scale(half, group=1) if self._has_offsets else None


@primitive
def widen_unit(kind: FormatType, place: types.Type, target: types.Type) -> Lowering:
    """Unpack a unit to whole bytes and float32 scales, once for many rows."""

    def emit(builder: ir.IRBuilder, _: ir.Value, place: ir.Value, target: ir.Value) -> None:
        unit = _IntegerUnit(builder, kind.packing, place)
        wide = _WideUnit(builder, kind.packing, target)
        for half in range(2):
            lines = [unit.levels(half, step) for step in range(STEPS)]
            lines += [unit.scale(half, group) for group in range(scales_per_unit(kind.packing))]
            if (offset := unit.offset(half)) is not None:
                lines.append(offset)
            for index, line in enumerate(lines):
                write(builder, wide.line(half, index), line)

    return types.void, emit


@primitive
def multiply_unit(
    tile: TileType, kind: FormatType, weights: types.Type, inputs: types.Type, stride: types.Type
) -> Lowering:
    """Add to the tile one unit's products with rows of rounded activations, which lie `stride` bytes apart.

    `weights` is the place of a packed unit, or the address of a widened one.
    """
    packing = kind.packing
    groups = scales_per_unit(packing)
    read_unit = _WideUnit if isinstance(weights, types.Integer) else _IntegerUnit

    def emit(
        builder: ir.IRBuilder, sums: ir.Value, _: ir.Value, weights: ir.Value, inputs: ir.Value, stride: ir.Value
    ) -> ir.Value:
        unit = read_unit(builder, packing, weights)
        rows = [builder.add(inputs, builder.mul(stride, I64(row))) for row in range(tile.rows)]

        def of_row(row: int, place: int, element: ir.Type) -> ir.Value:
            return broadcast(builder, read(builder, builder.add(rows[row], I64(place)), element))

        def add(sums: ir.Value, row: int, half: int, first: ir.Value, second: ir.Value) -> ir.Value:
            index = row * tile.vectors + half
            added = call(builder, "llvm.fma.v16f32", FLOATS, first, second, builder.extract_value(sums, index))
            return builder.insert_value(sums, added, index)

        halves = range(tile.vectors)
        for group in range(groups):
            starts = [of_row(row, _LAST if group else _FIRST_SUM, I32) for row in range(tile.rows)]
            dots = [[_DotProduct(builder, packing, start) for _ in halves] for start in starts]
            for step in range(STEPS * group // groups, STEPS * (group + 1) // groups):
                levels = [unit.levels(half, step) for half in halves]
                for row, row_dots in enumerate(dots):
                    activations = of_row(row, 4 * step, I32)
                    for dot, level in zip(row_dots, levels, strict=True):
                        dot.add(level, activations)
                keep_order(builder)
            scales = [unit.scale(half, group) for half in halves]
            for row, row_dots in enumerate(dots):
                scale, bias = of_row(row, _SCALE, F32), of_row(row, _SCALED_BIAS, F32)
                for half in halves:
                    biased = builder.bitcast(row_dots[half].total(), FLOATS)
                    sums = add(
                        sums, row, half, call(builder, "llvm.fma.v16f32", FLOATS, biased, scale, bias), scales[half]
                    )
                keep_order(builder)
        for half in halves:
            if (offset := unit.offset(half)) is not None:
                for row in range(tile.rows):
                    sums = add(sums, row, half, of_row(row, _LAST, F32), offset)
        return sums

    return tile, emit


class _DotProduct:
    """Emits a running sum in each word of the products of its four bytes. AVX2 sums in 16 bits while those suffice."""

    def __init__(self, builder: ir.IRBuilder, packing: QuantFormat, start: ir.Value) -> None:
        self._builder = builder
        self._is_signed = _is_signed(packing)
        largest = 128 if self._is_signed else max(integer_levels(packing)) + integer_zero(packing)
        self._steps_in_shorts = (2**15 - 1) // (2 * 127 * largest)
        self._total = start
        self._shorts = _SHORTS(0)
        self._steps = 0  # that `_shorts` holds

    def add(self, levels: ir.Value, activations: ir.Value) -> None:
        builder = self._builder
        if HAS_WIDE_VNNI:
            self._total = call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, self._total, levels, activations)
        elif HAS_VNNI:
            self._total = by_halves(builder, "llvm.x86.avx512.vpdpbusd.256", WORDS, self._total, levels, activations)
        else:
            levels, activations = (builder.bitcast(each, _LINE) for each in (levels, activations))
            if self._is_signed:  # The weights' signs pass to the activations.
                activations = by_halves(builder, "llvm.x86.avx2.psign.b", _LINE, activations, levels)
                levels = by_halves(builder, "llvm.x86.avx2.psign.b", _LINE, levels, levels)
            pairs = by_halves(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, levels, activations)
            self._shorts = pinned(builder, builder.add(self._shorts, pairs)) if self._steps else pairs
            self._steps += 1
            if self._steps == self._steps_in_shorts:
                self.total()

    def total(self) -> ir.Value:
        if self._steps:
            words = by_halves(self._builder, "llvm.x86.avx2.pmadd.wd", WORDS, self._shorts, _SHORTS(1))
            self._total = pinned(self._builder, self._builder.add(self._total, words))
            self._steps = 0
        return self._total
