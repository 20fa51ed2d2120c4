"""SIMD vectors for Numba, over LLVM's vector type.

Memory is addressed by raw float32 pointers. `load`, `store` and `ahead` count in vectors of `LANES` values.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from hitan_jax.kernels.cpu.compiler import LANES, inlined, routine

Vector = Any
Pointer = Any

_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_REGISTER = ir.VectorType(_FLOAT, LANES)


class VectorType(types.Type):
    """One or more registers. To LLVM it is an array of them, since it would pass a vector of three through memory."""

    def __init__(self, registers: int) -> None:
        self.registers = registers
        super().__init__(name=f"float32x{LANES}x{registers}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.ArrayType(_REGISTER, vector.registers))


_VECTOR = VectorType(1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))


def _by_register(context: Any, builder: Any, signature: Any, values: Any, operation: Callable[..., Any]) -> Any:
    """Applies `operation` to each register of the operands. A scalar is repeated across the lanes."""

    def registers(value: Any, kind: Any) -> list[Any]:
        if kind == signature.return_type:
            return cgutils.unpack_tuple(builder, value)
        scalar = context.cast(builder, value, kind, types.float32)
        one = builder.insert_element(ir.Constant(ir.VectorType(_FLOAT, 1), None), scalar, _INDEX(0))
        return [_shuffle(builder, one, one, [0] * LANES)] * signature.return_type.registers

    return cgutils.pack_array(builder, list(map(operation, *map(registers, values, signature.args))))


def _address(builder: Any, pointer: Any, index: Any, register: int) -> Any:
    offset = builder.mul(index, index.type(LANES), flags=["nsw"])
    start = builder.bitcast(builder.gep(pointer, [offset], inbounds=True), _REGISTER.as_pointer())
    return builder.gep(start, [_INDEX(register)], inbounds=True)


def _first_vector(*kinds: Any) -> VectorType:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), _VECTOR)


def _arithmetic(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def lowered(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            fusing = functools.partial(getattr(builder, instruction), flags=["contract"])  # lets a * b + c fuse
            return _by_register(context, builder, signature, values, fusing)

        return _first_vector(left, right)(left, right), emit

    @overload(operation, jit_options={"forceinline": True})
    def _(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the signatures)
        if isinstance(left, VectorType) or isinstance(right, VectorType):
            return lambda left, right: lowered(left, right)


for _instruction, _operations in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub,),
    "fmul": (operator.mul,),
}.items():
    for _operation in _operations:
        _arithmetic(_operation, _instruction)


@intrinsic(prefer_literal=True)
def zeros(_: Any, registers: Any) -> Any:
    """A zero vector that spans a constant number of registers."""
    vector = VectorType(registers.literal_value)
    return vector(registers), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def load_like(_: Any, pointer: Any, index: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = [_address(builder, values[0], values[1], register) for register in range(like.registers)]
        return cgutils.pack_array(builder, [builder.load(address, align=4) for address in addresses])

    return like(pointer, types.intp, like), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for register, value in enumerate(cgutils.unpack_tuple(builder, values[2])):
            builder.store(value, _address(builder, values[0], values[1], register), align=4)

    return types.void(pointer, types.intp, vector), emit


@intrinsic
def skip(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` scalars further on."""
    return pointer(pointer, types.intp), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


def _prefetch(to_write: bool) -> Any:
    """Asks for a cache line that is needed soon. Any address is harmless."""

    @intrinsic
    def ask(_: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            address = builder.bitcast(values[0], cgutils.voidptr_t)
            builder.call(function, [address, _INDEX(int(to_write)), _INDEX(2), _INDEX(1)])

        return types.void(pointer), emit

    return ask


prefetch, prefetch_to_write = _prefetch(False), _prefetch(True)


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Per lane, `then` where `left > right`. Any operand may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def select(a: Any, b: Any, yes: Any, no: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), yes, no)

        return _by_register(context, builder, signature, values, select)

    return _VECTOR(left, right, then, otherwise), emit


@intrinsic
def add_lane_sums(_: Any, pointer: Any, vectors: Any) -> Any:
    """Adds the sum over the lanes of `vectors[i]` to `pointer[i]`, for a tuple of 1, 2 or 4 vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        parts = [builder.extract_value(vector, 0) for vector in cgutils.unpack_tuple(builder, values[1])]
        # Each round adds neighbours and packs two vectors into one, which takes far fewer shuffles than one by one.
        while len(parts) > 1 or parts[0].type.count > len(vectors):
            width = parts[0].type.count * min(2, len(parts))
            pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
            parts = [
                builder.fadd(*(_shuffle(builder, a, b, list(range(parity, width, 2))) for parity in (0, 1)))
                for a, b in pairs
            ]
        target = builder.bitcast(values[0], parts[0].type.as_pointer())
        builder.store(builder.fadd(builder.load(target, align=4), parts[0]), target, align=4)

    return types.void(pointer, vectors), emit


@intrinsic(prefer_literal=True)
def shift_lanes(_: Any, vector: Any, offset: Any, run: Any) -> Any:
    """Each lane takes the one `offset` further on, or zero if that lies outside its own `run` of lanes."""
    by, length = offset.literal_value, run.literal_value
    lanes = [lane + by if 0 <= lane % length + by < length else LANES for lane in range(LANES)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifted = _shuffle(builder, builder.extract_value(values[0], 0), ir.Constant(_REGISTER, None), lanes)
        return cgutils.pack_array(builder, [shifted])

    return vector(vector, offset, run), emit


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copies a square of `LANES` values a side, with its rows as columns. The source may be signed bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(kind: Any, pointer: Any, stride: Any, index: int) -> Any:
            start = builder.gep(pointer, [builder.mul(stride, stride.type(index))])
            return builder.bitcast(start, ir.VectorType(context.get_value_type(kind.dtype), LANES).as_pointer())

        rows, half = (
            [builder.load(row(source, values[0], values[1], index), align=1) for index in range(LANES)],
            LANES // 2,
        )
        if source.dtype == types.int8:
            rows = [builder.sitofp(each, ir.VectorType(_FLOAT, LANES)) for each in rows]
        zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [_shuffle(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for index, vector in enumerate(rows):
            builder.store(vector, row(target, values[2], values[3], index), align=4)

    return types.void(source, types.intp, target, types.intp), emit


@inlined
def load(pointer: Pointer, index: int) -> Vector:
    return load_like(pointer, index, zeros(1))


@inlined
def ahead(pointer: Pointer, vectors: int) -> Pointer:
    return skip(pointer, vectors * LANES)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """Per lane, the larger; `b` if either is NaN."""
    return if_greater(a, b, a, b)


@inlined
def clear(pointer: Pointer, count: int) -> None:
    for index in range(count):
        pointer[index] = 0.0


@routine
def sum_lanes(vectors: Pointer, count: int, out: Pointer) -> None:
    clear(out, count)
    for index in range(count):
        add_lane_sums(skip(out, index), (load(vectors, index),))
