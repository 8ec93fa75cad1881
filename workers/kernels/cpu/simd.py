"""Pointers and 16-lane float32 vectors for numba.

They lower to LLVM's portable vector types: one register each with AVX-512, two with AVX2. A pointer to uint16 is a
pointer to bfloat16. Reading through it widens and writing rounds, so one kernel serves both model types.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from workers.cpu_info import cpu_features
from workers.kernels.cpu.jit import Compiled, kernel

LANES = 16
HAS_BFLOAT = "avx512bf16" in cpu_features()
F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Pointer = Any
Vector = Any
Code = tuple[types.Type, Callable[..., ir.Value | None]]
"""What a primitive gives for its arguments' types: its result's type, and `emit(builder, *arguments)`."""


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class PointerType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")

    @property
    def narrow(self) -> bool:
        return bool(self.element == types.uint16)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = VectorType()
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(define: Callable[..., Code]) -> Compiled:
    """Make a numba intrinsic. Its integer arguments arrive as int64 and its float arguments as float32."""

    def typed(_: object, *arguments: types.Type) -> tuple[Any, Callable[..., ir.Value]]:
        result, emit = define(*arguments)
        plain = [types.int64 if isinstance(kind, types.Integer) else kind for kind in arguments]
        plain = [types.float32 if isinstance(kind, types.Float) else kind for kind in plain]

        def generate(context: Any, builder: ir.IRBuilder, _: object, values: list[ir.Value]) -> ir.Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        return result(*plain), generate

    # numba reads the number of arguments from the signature, and would pass `*arguments` on as one tuple.
    by_count: list[Callable[..., Any]] = [
        lambda t: typed(t),
        lambda t, a: typed(t, a),
        lambda t, a, b: typed(t, a, b),
        lambda t, a, b, c: typed(t, a, b, c),
        lambda t, a, b, c, d: typed(t, a, b, c, d),
        lambda t, a, b, c, d, e: typed(t, a, b, c, d, e),
    ]
    compiled: Compiled = intrinsic(by_count[define.__code__.co_argcount])
    return compiled


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=2, typ=kind)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=2)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, ir.Constant(WORDS, None))


def _like(shape: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, LANES) if isinstance(shape, ir.VectorType) else element


def _read_floats(builder: ir.IRBuilder, pointer: PointerType, address: ir.Value, shape: ir.Type) -> ir.Value:
    if not pointer.narrow:
        return read(builder, address, shape)
    words = _like(shape, I32)
    return builder.bitcast(
        builder.shl(builder.zext(read(builder, address, _like(shape, I16)), words), words(16)), shape
    )


def rounded_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The nearest bfloat16, with ties to even, in the lower half of each word."""
    words = _like(value.type, I32)
    bits = builder.bitcast(value, words)
    half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return builder.lshr(builder.add(bits, half), words(16))


def _write_floats(builder: ir.IRBuilder, pointer: PointerType, address: ir.Value, value: ir.Value) -> None:
    if pointer.narrow and value.type == FLOATS and HAS_BFLOAT:
        value = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), value)
    elif pointer.narrow:
        value = builder.trunc(rounded_bits(builder, value), _like(value.type, I16))
    write(builder, address, value)


def _vector(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value if value.type == FLOATS else broadcast(builder, value)


# Pointers.


def _caster(element: types.Type) -> Compiled:
    return primitive(lambda address: (PointerType(element), lambda builder, address: address))


floats, integers, addresses = _caster(types.float32), _caster(types.int32), _caster(types.int64)


@primitive
def elements(address: types.Type, example: types.Type) -> Code:
    """A pointer to the model's type, of which `example` is a pointer or an array."""
    element = example.element if isinstance(example, PointerType) else example.dtype
    return PointerType(element), lambda builder, address, _: address


@primitive
def operands(address: types.Type, example: PointerType) -> Code:
    """A pointer to rows that go into a product: the model's type if the processor multiplies in it, else float32."""
    return PointerType(example.element if HAS_BFLOAT else types.float32), lambda builder, address, _: address


@primitive
def address_of(pointer: PointerType) -> Code:
    return types.int64, lambda builder, address: address


@primitive
def per_word(pointer: PointerType) -> Code:
    """How many of its elements fill 32 bits."""
    return types.int64, lambda builder, _: I64(32 // pointer.element.bitwidth)


@primitive
def _offset(pointer: PointerType, count: types.Type) -> Code:
    size = I64(pointer.element.bitwidth // 8)
    return pointer, lambda builder, address, count: builder.add(address, builder.mul(count, size))


@primitive
def _get(pointer: PointerType) -> Code:
    if pointer.element == types.int32:
        return types.int64, lambda builder, address: builder.sext(read(builder, address, I32), I64)
    if pointer.element == types.int64:
        return types.int64, lambda builder, address: read(builder, address, I64)
    return types.float32, lambda builder, address: _read_floats(builder, pointer, address, F32)


@primitive
def store(pointer: PointerType, value: types.Type) -> Code:
    """Write a vector, or one number."""
    if pointer.element == types.int64:
        return types.void, write
    return types.void, lambda builder, address, value: _write_floats(builder, pointer, address, value)


@primitive
def load(pointer: PointerType) -> Code:
    return VECTOR, lambda builder, address: _read_floats(builder, pointer, address, FLOATS)


@primitive
def prefetch(address: types.Type) -> Code:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        line = builder.inttoptr(address, ir.IntType(8).as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))  # for reading, data

    return types.void, emit


@overload(operator.add, strict=False)
def _pointer_add(pointer: types.Type, count: types.Type) -> Compiled | None:
    return (lambda pointer, count: _offset(pointer, count)) if isinstance(pointer, PointerType) else None


@overload(operator.getitem, strict=False)
def _pointer_get(pointer: types.Type, index: types.Type) -> Compiled | None:
    return (lambda pointer, index: _get(_offset(pointer, index))) if isinstance(pointer, PointerType) else None


# Vectors. Wherever one is expected, a number stands for a vector of copies.


def _lanewise(operate: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Compiled:
    return primitive(
        lambda a, b: (VECTOR, lambda builder, a, b: operate(builder, _vector(builder, a), _vector(builder, b)))
    )


def _arithmetic(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    operate = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    @overload(symbol, strict=False)
    def _(a: types.Type, b: types.Type) -> Compiled | None:
        return (lambda a, b: operate(a, b)) if VECTOR in (a, b) else None


for _symbol, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _arithmetic(getattr(operator, _symbol), _instruction)

# If the first is NaN, these give the second.
larger = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
smaller = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@primitive
def splat(value: types.Type) -> Code:
    return VECTOR, broadcast


@primitive
def where_at_least(vector: VectorType, bound: types.Type, value: types.Type) -> Code:
    """`value` in the lanes where `vector` >= `bound`, else 0."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, bound: ir.Value, value: ir.Value) -> ir.Value:
        return builder.select(
            builder.fcmp_ordered(">=", vector, _vector(builder, bound)), _vector(builder, value), FLOATS(0.0)
        )

    return VECTOR, emit


@primitive
def keep_lanes(vector: VectorType, start: types.Type, stop: types.Type) -> Code:
    """Minus infinity outside the lanes from `start` up to `stop`, which may lie beyond either end."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, start: ir.Value, stop: ir.Value) -> ir.Value:
        lanes = WORDS(list(range(LANES)))
        start, stop = (broadcast(builder, builder.trunc(edge, I32)) for edge in (start, stop))
        inside = builder.and_(builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop))
        return builder.select(inside, vector, FLOATS(float("-inf")))

    return VECTOR, emit


def _reduction(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Compiled:
    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return primitive(lambda vector: (types.float32, emit))


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a small float32 to an integer, which lands in the lowest bits as a biased exponent."""


@primitive
def _power_of_two(rounded: VectorType) -> Code:
    return VECTOR, lambda builder, rounded: builder.bitcast(
        builder.shl(builder.bitcast(rounded, WORDS), WORDS(23)), FLOATS
    )


@kernel
def exp(x: Vector) -> Vector:
    """Within 3e-7 of e ** x, relatively. Exactly 0 below -88, finite above 88, and NaN for NaN."""
    x = smaller(88.0, larger(-88.0, x))
    rounded = x * 1.4426950408889634 + _ROUNDER
    power = rounded - _ROUNDER
    r = x - power * 0.693359375 + power * 2.12194440e-4  # ln 2 in two parts, of which the first multiplies exactly
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _power_of_two(rounded)
