"""Unpacks one unit of any quantised format into vectors. This is the only part of the kernels that knows the formats.

A format reaches a kernel as a numba type, so a kernel is written once and compiled for each format that it meets.
"""

from collections.abc import Callable
from dataclasses import replace

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from workers.cpu_info import cpu_features
from workers.kernels.cpu import fp8
from workers.kernels.cpu.jit import Compiled
from workers.kernels.cpu.quant_layout import LINE_BYTES, STRAND_BYTES, TermPlaces, scales_per_unit
from workers.kernels.cpu.simd import (
    BYTES,
    FLOATS,
    HALF_FLOATS,
    I8,
    I16,
    I64,
    LANES,
    WORDS,
    by_halves,
    call,
    primitive,
    read,
)
from workers.model.quantisation import LEVEL_TABLES, UNIT, Levels, QuantFormat, ScaleType

Format = int
"""A kernel's argument of `FormatType`. Its value means nothing."""

STEPS = UNIT // 4
"""A step is four neighbouring inputs, which have one byte each in a word."""

_EVERY_BYTE = 0x01010101
_LINE = ir.VectorType(I8, LINE_BYTES)


class FormatType(types.Type):
    """The numba type of a format. Formats that need the same code have the same type."""

    def __init__(self, packing: QuantFormat) -> None:
        self.packing = replace(packing, name="", is_reordered=False)
        super().__init__("Format_" + "_".join(str(getattr(each, "name", each)) for each in vars(self.packing).values()))


register_model(FormatType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))


def format_constant(value_of: Callable[[QuantFormat], int]) -> Compiled:
    """Make a primitive that gives a kernel one fact about its format, as a constant."""
    return primitive(lambda kind: (types.int64, lambda builder, _: I64(value_of(kind.packing))))


strands = format_constant(lambda packing: 2 * packing.bits)
units_per_block = format_constant(lambda packing: packing.block // UNIT)
half_block_bytes = format_constant(lambda packing: TermPlaces.of(packing).end)


def integer_levels(packing: QuantFormat) -> list[int]:
    """Return the integer that each code stands for. Those of FP4 are doubled, and its scales are halved."""
    if packing.levels is Levels.INTEGERS:
        return [code - packing.zero for code in range(2**packing.bits)]
    return [int(level * (2 if packing.levels is Levels.FP4 else 1)) for level in LEVEL_TABLES[packing.levels]]


def integer_zero(packing: QuantFormat) -> int:
    """Return what `PackedUnit.levels` adds to the integers, so that none is negative."""
    return -min(integer_levels(packing))


class PackedUnit:
    """Emits the reads of one unit of a panel. `place` holds the addresses of its codes and of its block's terms, and
    the unit's number within that block.
    """

    def __init__(self, builder: ir.IRBuilder, packing: QuantFormat, place: ir.Value) -> None:
        self._builder = builder
        self._packing = packing
        self._terms_at = TermPlaces.of(packing)
        self._codes, self._terms, self._unit_in_block = (builder.extract_value(place, index) for index in range(3))

    def levels(self, half: int, step: int) -> ir.Value:
        """Return words that hold the integers of one step, each plus `integer_zero`, as unsigned bytes."""
        builder = self._builder
        packing = self._packing
        if packing.bits == 8:
            return self._word(half, step)
        codes = builder.and_(builder.lshr(self._word(half, step % 4), WORDS(step // 4 * 4)), WORDS(15 * _EVERY_BYTE))
        if extra_bits := packing.bits - 4:
            word, bit = divmod(step * extra_bits, 8)
            high = self._word(half, 4 + word)
            high = builder.shl(high, WORDS(4 - bit)) if bit <= 4 else builder.lshr(high, WORDS(bit - 4))
            codes = builder.or_(codes, builder.and_(high, WORDS((2**extra_bits - 1 << 4) * _EVERY_BYTE)))
        if packing.levels is Levels.INTEGERS:
            return codes
        return _look_up(builder, [level + integer_zero(packing) for level in integer_levels(packing)], codes)

    def scale(self, half: int, group: int) -> ir.Value:
        """Return what multiplies the integers of one of the unit's groups."""
        scale = self._factor(half, self._terms_at.scales)
        if self._packing.group:
            return self._builder.fmul(scale, self._group_factor(half, self._terms_at.group_scales, group))
        factor = {Levels.FP4: 0.5, Levels.FP8: fp8.SHRINKAGE}.get(self._packing.levels)
        return self._builder.fmul(scale, FLOATS(factor)) if factor else scale

    def offset(self, half: int) -> ir.Value | None:
        """Return what is added to each weight of the unit, if anything. A zero point comes to the same."""
        builder = self._builder
        if self._packing.has_zero_points:
            zero_points = builder.uitofp(self._term(half, self._terms_at.zero_points, BYTES), FLOATS)
            return builder.fneg(builder.fmul(zero_points, self.scale(half, group=0)))
        if not self._packing.has_offsets:
            return None
        offset = self._factor(half, self._terms_at.offsets)
        if self._packing.group:
            return builder.fmul(offset, self._group_factor(half, self._terms_at.group_offsets, group=0))
        return offset

    def weights(self, half: int, step: int) -> list[ir.Value]:
        """Return the dequantised weights of the four inputs of one step."""
        builder = self._builder
        if self._packing.levels is Levels.FP8:  # Its lines are [input, output], as the conversion takes them.
            line = builder.add(self._codes, I64((2 * step + half) * STRAND_BYTES))
            values = [fp8.read_shrunk(builder, builder.add(line, I64(i * LANES))) for i in range(4)]
        else:
            words = self.levels(half, step)
            levels = [builder.and_(builder.lshr(words, WORDS(8 * i)), WORDS(255)) for i in range(4)]
            values = [builder.sitofp(builder.sub(each, WORDS(integer_zero(self._packing))), FLOATS) for each in levels]
        scale = self.scale(half, group=step * scales_per_unit(self._packing) // STEPS)
        if (offset := self.offset(half)) is None:
            return [builder.fmul(each, scale) for each in values]
        return [call(builder, "llvm.fma.v16f32", FLOATS, each, scale, offset) for each in values]

    def _word(self, half: int, word: int) -> ir.Value:
        return read(self._builder, self._builder.add(self._codes, I64((2 * word + half) * STRAND_BYTES)), WORDS)

    def _term(self, half: int, start: int, kind: ir.Type, further: ir.Value | None = None) -> ir.Value:
        address = self._builder.add(self._terms, I64(half * self._terms_at.end + start))
        return read(self._builder, address if further is None else self._builder.add(address, further), kind)

    def _factor(self, half: int, start: int) -> ir.Value:
        """Read a block's scales or offsets as float32."""
        builder = self._builder
        match self._packing.scale_type:
            case ScaleType.FLOAT32:
                return self._term(half, start, FLOATS)
            case ScaleType.FLOAT16:
                return builder.fpext(self._term(half, start, HALF_FLOATS), FLOATS)
            case ScaleType.BFLOAT16:
                bits = builder.shl(builder.zext(self._term(half, start, ir.VectorType(I16, LANES)), WORDS), WORDS(16))
            case ScaleType.POWER:
                bits = builder.shl(builder.zext(self._term(half, start, BYTES), WORDS), WORDS(23))
        return builder.bitcast(bits, FLOATS)

    def _group_factor(self, half: int, start: int, group: int) -> ir.Value:
        further = self._builder.mul(self._unit_in_block, I64(LANES * scales_per_unit(self._packing)))
        return self._builder.sitofp(self._term(half, start + LANES * group, BYTES, further), FLOATS)


def _look_up(builder: ir.IRBuilder, table: list[int], codes: ir.Value) -> ir.Value:
    """Replace each byte of `codes` with its entry of a table of 16."""
    tables = _LINE([entry - 256 if entry > 127 else entry for entry in table] * 4)
    codes = builder.bitcast(codes, _LINE)
    if "avx512bw" in cpu_features():
        return builder.bitcast(call(builder, "llvm.x86.avx512.pshuf.b.512", _LINE, tables, codes), WORDS)
    return builder.bitcast(by_halves(builder, "llvm.x86.avx2.pshuf.b", _LINE, tables, codes), WORDS)
