"""Straight-line code on vectors of 16 floats, for loops that LLVM would not vectorize itself.

A function under `unrolled` runs once, while a kernel is compiled. Its arguments are `Value`s, and
each operation on them becomes an instruction, so its Python loops leave no trace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, BYTES = 16, 64

_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS, _MASK = ir.VectorType(_FLOAT, LANES), ir.VectorType(ir.IntType(1), LANES)
_PLACES = ir.VectorType(_I32, LANES)


class Value:
    """An address or another integer, a float, a vector, or a mask with a bit for each lane."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self._value = builder, value

    def _emit(self, instruction: str, *operands: Any, **options: Any) -> "Value":
        return Value(self._builder, getattr(self._builder, instruction)(*operands, **options))

    def _vector(self, given: Any) -> Any:
        """A float stands for itself in every lane, and a list has a constant for each."""
        if not isinstance(given, Value):
            return _FLOATS([*map(float, given if isinstance(given, list) else [given] * LANES)])
        if given._value.type == _FLOATS:
            return given._value
        first = self._builder.insert_element(_FLOATS(ir.Undefined), given._value, _I32(0))
        return self._builder.shuffle_vector(first, first, _PLACES(None))

    def _binary(self, instruction: str, other: Any) -> "Value":
        if isinstance(kind := self._value.type, ir.IntType):
            operand = other._value if isinstance(other, Value) else kind(other)
            return self._emit(instruction, self._value, operand)
        return self._emit(f"f{instruction}", self._vector(self), self._vector(other))

    def __add__(self, other: Any) -> "Value":
        return self._binary("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._binary("mul", other)

    def __neg__(self) -> "Value":
        return self._emit("fneg", self._value)

    def __gt__(self, other: Any) -> "Value":
        return self._emit("fcmp_ordered", ">", self._value, self._vector(other))

    def times_plus(self, factor: Any, addend: "Value") -> "Value":
        """With one rounding, where the processor can."""
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        name = f"llvm.fmuladd.v{LANES}f32"
        function = cgutils.get_or_insert_function(self._builder.module, signature, name)
        return self._emit("call", function, [*map(self._vector, (self, factor, addend))])

    def shuffle(self, other: "Value", places: Sequence[int]) -> "Value":
        """The lanes at those places, among this vector's and then the other's."""
        return self._emit("shuffle_vector", self._value, other._value, _PLACES([*places]))

    def select(self, if_set: Any, if_clear: Any) -> "Value":
        return self._emit("select", self._value, self._vector(if_set), self._vector(if_clear))

    def mask(self, quarter: int) -> "Value":
        """Sixteen of a word's bits."""
        bits = self._builder.trunc(self._binary("lshr", LANES * quarter)._value, _I16)
        return self._emit("bitcast", bits, _MASK)

    def _pointer(self, kind: Any) -> Any:
        return self._builder.inttoptr(self._value, kind.as_pointer())

    def load(self) -> "Value":
        return self._emit("load", self._pointer(_FLOATS), align=4)

    def load_float(self) -> "Value":
        return self._emit("load", self._pointer(_FLOAT), align=4)

    def load_mask(self) -> "Value":
        return self._emit("bitcast", self._builder.load(self._pointer(_I16), align=1), _MASK)

    def store(self, given: "Value") -> None:
        """Write a vector or a mask to this address."""
        value = given._value
        value = self._builder.bitcast(value, _I16) if value.type == _MASK else value
        self._builder.store(value, self._pointer(value.type), align=1)

    def prefetch(self) -> None:
        """Have the line at this address fetched into the second cache. It need not exist."""
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.prefetch.p0")
        self._builder.call(hint, [self._pointer(ir.IntType(8)), *map(_I32, (0, 2, 1))])

    @contextmanager
    def if_equal(self, number: int) -> Iterator[None]:
        """The block's instructions run only if this integer has that value."""
        with self._builder.if_then(
            self._builder.icmp_signed("==", self._value, self._value.type(number))
        ):
            yield

    def fold(self, step: Callable[..., list["Value"]], count: int) -> list["Value"]:
        """A real loop up to this integer: `step(index, vectors)` updates `count` vectors from 0."""
        builder = self._builder
        places = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(count)]
        with cgutils.for_range(builder, self._value) as loop:
            vectors = step(Value(builder, loop.index), [self._emit("load", at) for at in places])
            for place, vector in zip(places, vectors, strict=True):
                builder.store(vector._value, place)
        return [self._emit("load", place) for place in places]


def unrolled(function: Callable[..., None]) -> Any:
    """Make a function of `Value`s one that kernels can call, with integers and float32s."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        function(*(Value(builder, each) for each in cgutils.unpack_tuple(builder, args[0])))

    def typed(_: Any, *args: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(args)), generate

    return intrinsic(typed)
