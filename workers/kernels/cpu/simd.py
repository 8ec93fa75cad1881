"""Pointers and 16-lane float32 vectors for numba.

They lower to LLVM's portable vector types: one register each with AVX-512, two with AVX2. A pointer to uint16 is a
pointer to bfloat16. Reading through it widens and writing rounds, so one kernel serves both model dtypes.

`pointer + n` advances by n elements, `pointer[i]` reads one element, and `load` and `store` move a whole vector. A
kernel learns the model's dtype from a pointer of that type, which is called `example` where it serves no other purpose.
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
F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
BYTES = ir.VectorType(I8, LANES)
HALF_FLOATS = ir.VectorType(ir.HalfType(), LANES)

Pointer = Any
Vector = Any
Lowering = tuple[types.Type, Callable[..., ir.Value | None]]
"""What a primitive gives for its arguments' types: its result's type, and `emit(builder, *arguments)`."""


class BFloat(ir.Type):
    """LLVM's bfloat16 type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class PointerType(types.Type):
    """The numba type of a raw address together with the type of its elements."""

    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")

    @property
    def is_bfloat16(self) -> bool:
        return bool(self.element == types.uint16)


class VectorType(types.Type):
    """The numba type of `LANES` float32 values."""

    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = VectorType()
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(define: Callable[..., Lowering]) -> Compiled:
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
        lambda t, a, b, c, d, e, f: typed(t, a, b, c, d, e, f),
    ]
    compiled: Compiled = intrinsic(by_count[define.__code__.co_argcount])
    return compiled


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call to an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def by_halves(builder: ir.IRBuilder, name: str, result: ir.VectorType, *arguments: ir.Value) -> ir.Value:
    """Emit a 256-bit intrinsic for each half of its 512-bit arguments, and join the results."""
    half = ir.VectorType(result.element, result.count // 2)
    pairs = zip(*(_halves(builder, each) for each in arguments), strict=True)
    return builder.shuffle_vector(*(call(builder, name, half, *parts) for parts in pairs), _lanes(0, result.count))


def pinned(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Have a vector computed here, in AVX2's registers. The compiler would put a sum off, and spill all its terms."""
    halves = [
        builder.asm(ir.FunctionType(half.type, [half.type]), "", "=x,0", [half], side_effect=True)
        for half in _halves(builder, vector)
    ]
    return builder.shuffle_vector(*halves, _lanes(0, vector.type.count))


def _halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    count = vector.type.count // 2
    return [builder.shuffle_vector(vector, vector, _lanes(start, count)) for start in (0, count)]


def _lanes(start: int, count: int) -> ir.Constant:
    return ir.VectorType(I32, count)(list(range(start, start + count)))


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=2, typ=kind)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=2)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, ir.Constant(WORDS, None))


def _like(shape: ir.Type, element: ir.Type) -> ir.Type:
    """Return a vector of `element` if `shape` is a vector, and else `element` itself."""
    return ir.VectorType(element, LANES) if isinstance(shape, ir.VectorType) else element


def read_floats(builder: ir.IRBuilder, pointer: PointerType, address: ir.Value, shape: ir.Type) -> ir.Value:
    if not pointer.is_bfloat16:
        return read(builder, address, shape)
    words = _like(shape, I32)
    halves = read(builder, address, _like(shape, I16))
    return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), shape)


def rounded_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round to the nearest bfloat16, with ties to even, and return it in the lower half of each word."""
    words = _like(value.type, I32)
    bits = builder.bitcast(value, words)
    half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return builder.lshr(builder.add(bits, half), words(16))


def _write_floats(builder: ir.IRBuilder, pointer: PointerType, address: ir.Value, value: ir.Value) -> None:
    if pointer.is_bfloat16 and value.type == FLOATS and HAS_BFLOAT:
        value = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), value)
    elif pointer.is_bfloat16:
        value = builder.trunc(rounded_bits(builder, value), _like(value.type, I16))
    write(builder, address, value)


def _vector(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value if value.type == FLOATS else broadcast(builder, value)


# Pointers.


def _caster(element: types.Type) -> Compiled:
    """Make the primitive that turns an address into a pointer to `element`."""
    return primitive(lambda address: (PointerType(element), lambda builder, address: address))


floats = _caster(types.float32)
integers = _caster(types.int32)
octets = _caster(types.uint8)  # only to `move`
addresses = _caster(types.int64)  # also for counters and other int64 values


@primitive
def elements(address: types.Type, example: types.Type) -> Lowering:
    """Return a pointer to the model's dtype. `example` is a pointer or an array of that dtype."""
    element = example.element if isinstance(example, PointerType) else example.dtype
    return PointerType(element), lambda builder, address, _: address


@primitive
def operands(address: types.Type, example: PointerType) -> Lowering:
    """Return a pointer to a product's input rows: the model's dtype if the processor multiplies in it, else float32."""
    return PointerType(example.element if HAS_BFLOAT else types.float32), lambda builder, address, _: address


@primitive
def address_of(pointer: PointerType) -> Lowering:
    return types.int64, lambda builder, address: address


@primitive
def per_word(pointer: PointerType) -> Lowering:
    """Return how many elements fill a 32-bit word: 2 of bfloat16 or 1 of float32. Kernels call the result `pack`."""
    return types.int64, lambda builder, _: I64(32 // pointer.element.bitwidth)


@primitive
def _offset(pointer: PointerType, count: types.Type) -> Lowering:
    size = I64(pointer.element.bitwidth // 8)
    return pointer, lambda builder, address, count: builder.add(address, builder.mul(count, size))


@primitive
def _get(pointer: PointerType) -> Lowering:
    if pointer.element == types.int32:
        return types.int64, lambda builder, address: builder.sext(read(builder, address, I32), I64)
    if pointer.element == types.int64:
        return types.int64, lambda builder, address: read(builder, address, I64)
    return types.float32, lambda builder, address: read_floats(builder, pointer, address, F32)


@primitive
def store(pointer: PointerType, value: types.Type) -> Lowering:
    """Write a vector, or one number."""
    if pointer.element == types.int64:
        return types.void, write
    return types.void, lambda builder, address, value: _write_floats(builder, pointer, address, value)


@primitive
def store_exactly(pointer: PointerType, vector: VectorType) -> Lowering:
    """Write a vector whose values need no rounding."""

    def emit(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
        if pointer.is_bfloat16:
            vector = builder.trunc(builder.lshr(builder.bitcast(vector, WORDS), WORDS(16)), ir.VectorType(I16, LANES))
        write(builder, address, vector)

    return types.void, emit


@primitive
def move(target: PointerType, source: PointerType) -> Lowering:
    """Copy one element as it is, without widening and rounding it."""
    bits = ir.IntType(source.element.bitwidth)
    return types.void, lambda builder, target, source: write(builder, target, read(builder, source, bits))


@primitive
def move_several(target: PointerType, source: PointerType, example: PointerType) -> Lowering:
    """Copy as many elements as a word holds of `example`."""
    bits = ir.IntType(source.element.bitwidth * 32 // example.element.bitwidth)
    return types.void, lambda builder, target, source, _: write(builder, target, read(builder, source, bits))


@primitive
def load(pointer: PointerType) -> Lowering:
    """Read a vector."""
    return VECTOR, lambda builder, address: read_floats(builder, pointer, address, FLOATS)


@primitive
def prefetch(address: types.Type) -> Lowering:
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
    """Overload a Python operator for vectors with an LLVM instruction."""
    operate = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    @overload(symbol, strict=False)
    def _(a: types.Type, b: types.Type) -> Compiled | None:
        return (lambda a, b: operate(a, b)) if VECTOR in (a, b) else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")

# If the first is NaN, these give the second.
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@primitive
def splat(value: types.Type) -> Lowering:
    """Return a vector with `value` in every lane."""
    return VECTOR, broadcast


@primitive
def where_at_least(vector: VectorType, bound: types.Type, value: types.Type) -> Lowering:
    """Return `value` in the lanes where `vector` >= `bound`, and 0 in the others."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, bound: ir.Value, value: ir.Value) -> ir.Value:
        reached = builder.fcmp_ordered(">=", vector, _vector(builder, bound))
        return builder.select(reached, _vector(builder, value), FLOATS(0.0))

    return VECTOR, emit


@primitive
def keep_lanes(vector: VectorType, start: types.Type, stop: types.Type) -> Lowering:
    """Put minus infinity outside the lanes from `start` up to `stop`, which may lie beyond either end."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, start: ir.Value, stop: ir.Value) -> ir.Value:
        lanes = WORDS(list(range(LANES)))
        start = broadcast(builder, builder.trunc(start, I32))
        stop = broadcast(builder, builder.trunc(stop, I32))
        inside = builder.and_(builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop))
        return builder.select(inside, vector, FLOATS(float("-inf")))

    return VECTOR, emit


def _reduction(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Compiled:
    """Make the primitive that combines a vector's lanes into one number, pairwise."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return primitive(lambda vector: (types.float32, emit))


reduce_sum = _reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a small float32 to an integer, which lands in the lowest bits as a biased exponent."""


@primitive
def _power_of_two(rounded: VectorType) -> Lowering:
    return VECTOR, lambda builder, rounded: builder.bitcast(
        builder.shl(builder.bitcast(rounded, WORDS), WORDS(23)), FLOATS
    )


@kernel
def exp(x: Vector) -> Vector:
    """Return e ** x to a relative error of 3e-7. It is exactly 0 below -88, finite above 88, and NaN for NaN."""
    x = minimum(88.0, maximum(-88.0, x))
    rounded = x * 1.4426950408889634 + _ROUNDER
    power = rounded - _ROUNDER
    r = x - power * 0.693359375 + power * 2.12194440e-4  # ln 2 in two parts, of which the first multiplies exactly
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _power_of_two(rounded)


@kernel
def exp2(x: Vector) -> Vector:
    """Return 2 ** x for an x of at most 0, to a relative error of 3e-7. It is exactly 0 below -127, and NaN for NaN."""
    x = maximum(-127.0, x)
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    series = ((((r * 1.3264727e-3 + 9.6715126e-3) * r + 5.5507337e-2) * r + 0.24022242) * r + 0.69314698) * r + 1.0
    return series * _power_of_two(rounded)
