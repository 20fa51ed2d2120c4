"""Raw addresses, atomics and C calls for Numba. Every address is held as an integer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        pointer = types.CPointer(element)
        return pointer(types.int64), lambda context, builder, _, values: builder.inttoptr(
            values[0], context.get_value_type(pointer)
        )

    return cast


words, integers, signed_bytes, floats = map(_pointer_to, (types.int64, types.int32, types.int8, types.float32))


def _atomic(operation: str) -> Any:
    """Changes the word at an address, and returns what it was."""

    @intrinsic
    def change(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "seq_cst")

        return types.int64(types.int64, types.int64), emit

    return change


fetch_add, exchange = _atomic("add"), _atomic("xchg")


@intrinsic(prefer_literal=True)
def symbol(_: Any, name: Any) -> Any:
    """The address of a named symbol. It is looked up as the code loads, so the code can be cached."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [])
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, kind, name.literal_value), _WORD)

    return types.int64(name), emit


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a C function whose arguments and result are each one word."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit
