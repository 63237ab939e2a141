"""Comparisons of 64 floats at a time, as vector instructions that LLVM would not find itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 64
MAGNITUDE = 0x7FFFFFFF

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_I32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=4)


def _splat(builder: Any, value: Any) -> Any:
    vector = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(first, vector, ir.Constant(_WORDS, None))


@intrinsic
def exceeding(_: Any, address: Any, limit: Any) -> Any:
    """A bit for each float whose magnitude, read as an integer, is above `limit`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sizes = builder.and_(_load(builder, args[0], _WORDS), _splat(builder, _I32(MAGNITUDE)))
        above = builder.icmp_signed(">", sizes, _splat(builder, builder.trunc(args[1], _I32)))
        return builder.bitcast(above, _I64)

    return types.uint64(types.int64, types.int64), generate


@intrinsic
def store_signs(_: Any, codes_at: Any, address: Any) -> Any:
    """Write each float's sign bit."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        signs = builder.icmp_signed("<", _load(builder, args[1], _WORDS), ir.Constant(_WORDS, None))
        builder.store(builder.bitcast(signs, _I64), builder.inttoptr(args[0], _I64.as_pointer()), 4)

    return types.void(types.int64, types.int64), generate


@intrinsic
def put_signed(_: Any, address: Any, codes_at: Any, value: Any, add: Any) -> Any:
    """Write or add `value` to each float, negated where its bit at `codes_at` is set."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        flags = builder.bitcast(_load(builder, args[1], _I64), ir.VectorType(ir.IntType(1), LANES))
        values = builder.select(
            flags, _splat(builder, builder.fneg(args[2])), _splat(builder, args[2])
        )
        target = builder.inttoptr(args[0], _FLOATS.as_pointer())
        with builder.if_else(args[3]) as (adding, writing):
            with adding:
                builder.store(builder.fadd(builder.load(target, align=4), values), target, align=4)
            with writing:
                builder.store(values, target, align=4)

    return types.void(types.int64, types.int64, types.float32, types.boolean), generate


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])
