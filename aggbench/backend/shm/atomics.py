"""Ordered loads and stores on shared memory, and how a kernel waits for them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from aggbench.kernels.jit import inline

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SPINS = 200
_NAPS = 200

#: Yields to allow before a wait turns to sleep. Pass none for a wait that is already long.
YIELDS = 5000


@intrinsic
def acquire(_: Any, address: Any) -> Any:
    """Load a counter, and with it all that was written before its release."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def release(_: Any, address: Any, value: Any) -> Any:
    """Store a counter after all earlier reads and writes."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.store_atomic(args[1], builder.inttoptr(args[0], _I64.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), generate


def _call_libc(builder: Any, name: str, args: Any) -> Any:
    signature = ir.FunctionType(_I32, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def _yield(_: Any) -> Any:
    return types.int32(), lambda _, builder, __, args: _call_libc(builder, "sched_yield", args)


@intrinsic
def _sleep(_: Any, microseconds: Any) -> Any:
    signature = types.int32(types.int32)
    return signature, lambda _, builder, __, args: _call_libc(builder, "usleep", args)


@inline
def back_off(attempt: int, yields: int) -> bool:
    """Spin, then yield the core, then sleep; False once Python should get a turn.

    Python's turn comes within some 50 ms. It is when signals, dead peers and the timeout are
    looked at.
    """
    if attempt >= _SPINS + yields:
        _sleep(20 if yields else 200)
    elif attempt >= _SPINS:
        _yield()
    return attempt < _SPINS + yields + _NAPS
