"""The arithmetic of an all-reduce, compiled for one dtype and op at a time."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from aggbench.kernels import jit
from aggbench.kernels.jit import copy_bytes, inline, pointer, scratch

OPS = ("sum", "avg", "product", "min", "max")
_SUM, _AVG, _PRODUCT, _MIN, _MAX = range(len(OPS))
_BLOCK = 1024

# How each dtype is stored, and what it is added up in.
_TYPES: dict[torch.dtype, tuple[Any, Any]] = {
    torch.float32: (np.float32, np.float32),
    torch.float64: (np.float64, np.float64),
    torch.float16: (np.uint16, np.float32),
    torch.bfloat16: (np.uint16, np.float32),
    torch.int64: (np.int64, np.int64),
    torch.int32: (np.int32, np.int32),
    torch.int16: (np.int16, np.int16),
    torch.int8: (np.int8, np.int8),
    torch.uint8: (np.uint8, np.uint8),
    torch.bool: (np.uint8, np.uint8),
}


@inline
def _widen(value: Any, half: int) -> Any:
    if half == 1:
        return jit.from_float16(np.uint16(value))
    return jit.from_bfloat16(np.uint16(value))


@inline
def _narrow(value: Any, half: int) -> Any:
    return jit.to_float16(np.float32(value)) if half == 1 else jit.to_bfloat16(np.float32(value))


@inline
def _combine(a: Any, b: Any, op: int) -> Any:
    if op <= _AVG:
        return a + b
    if op == _PRODUCT:
        return a * b
    keep = a < b if op == _MIN else a > b
    return a if keep | (a != a) else b


@cache
def reducer(dtype: torch.dtype, op: str) -> Any:
    """The C function that `call` runs, or None if gloo has to reduce this.

    It reduces `size` bytes from two or more ranks in rank order, so that an element's result
    does not depend on where it lies in a message. Rank r's part is at `first + r * stride`,
    except that this rank's is at `own`. The result replaces every part.
    """
    if dtype not in _TYPES or op not in OPS or (op == "avg" and not dtype.is_floating_point):
        return None
    if dtype == torch.float16 and not jit.has_float16():
        return None
    stored, wide = _TYPES[dtype]
    half = {torch.float16: 1, torch.bfloat16: 2}.get(dtype, 0)
    code = _MAX if dtype == torch.bool and op == "sum" else OPS.index(op)
    width = dtype.itemsize

    def reduce(own: int, first: int, stride: int, size: int, me: int, n: int) -> None:
        if n == 2 and code <= _PRODUCT:
            # The order of two terms does not matter, and to halve is as exact as to divide.
            a, b = pointer(own, stored), pointer(first + (1 - me) * stride, stored)
            for i in range(size // width):
                x = wide(_widen(a[i], half)) if half else wide(a[i])
                x = wide(_combine(x, wide(_widen(b[i], half)) if half else wide(b[i]), code))
                x = wide(x * wide(0.5)) if code == _AVG else x
                a[i] = b[i] = stored(_narrow(x, half)) if half else stored(x)
            return
        total = scratch(_BLOCK, wide)
        for at in range(0, size, _BLOCK * width):
            count = min(_BLOCK, (size - at) // width)
            a = pointer((own if me == 0 else first) + at, stored)
            b = pointer((own if me == 1 else first + stride) + at, stored)
            for i in range(count):
                x = wide(_widen(a[i], half)) if half else wide(a[i])
                y = wide(_widen(b[i], half)) if half else wide(b[i])
                total[i] = _combine(x, y, code)
            for rank in range(2, n):
                b = pointer((own if me == rank else first + rank * stride) + at, stored)
                for i in range(count):
                    y = wide(_widen(b[i], half)) if half else wide(b[i])
                    total[i] = _combine(total[i], y, code)
            a = pointer(own + at, stored)
            for i in range(count):
                x = wide(total[i] / wide(n)) if code == _AVG else total[i]
                a[i] = stored(_narrow(x, half)) if half else stored(x)
            for rank in range(n):
                if rank != me:
                    copy_bytes(first + rank * stride + at, own + at, count * width)

    reduce.__qualname__ = f"reduce_{dtype}_{op}"
    return jit.compile_cached(numba.cfunc, "void(i8, i8, i8, i8, i8, i8)", reduce)


@intrinsic
def call(
    _: Any, address: Any, own: Any, first: Any, stride: Any, size: Any, me: Any, n: Any
) -> Any:
    """Run the reducer at `address`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), args[1:])

    return types.void(*[types.int64] * 7), generate
