"""How numba kernels are compiled and cached, and the primitives that numba lacks.

Kernels take addresses rather than arrays: that is the cheapest call from Python, and it reaches
dtypes that numpy does not have.
"""

import hashlib
import pickle
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_GOLDEN, _FIRST_MIX, _SECOND_MIX = SPLITMIX = (
    0x9E3779B97F4A7C15,
    0xBF58476D1CE4E5B9,
    0x94D049BB133111EB,
)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is meant for a user's own functions. These cannot run as Python."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def inline(function: Callable[..., Any]) -> Any:
    """For the small functions that kernels call; each is compiled into its caller."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


@cache
def _warn_of_no_cache() -> None:
    # Local ranks fork from a server that has given the warning already.
    warnings.warn(
        "aggbench's cache of compiled kernels is read-only or damaged, so every start is slow: set "
        "NUMBA_CACHE_DIR to a new folder",
        stacklevel=2,
    )


@cache
def _sources(folder: Path) -> bytes:
    """All the code that a kernel in a folder may call, as it was when that was first asked."""
    return b"".join(map(Path.read_bytes, sorted({*folder.glob("*.py"), Path(__file__)})))


def _folder(function: Callable[..., Any]) -> Path:
    return Path(function.__code__.co_filename).parent


def _build_hash(function: Callable[..., Any]) -> str:
    processor = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    return hashlib.sha256(processor + _sources(_folder(function))).hexdigest()[:12]


@_jit_enabled()
def compile_cached(decorator: Any, signature: str, function: Any, **options: Any) -> Any:
    """Compile for one signature, through the disk cache if that works.

    Each build of a function gets a name, and so files, of its own. numba looks only at the
    function's own source file, and numbers the entries under a name without a lock: it would load
    stale code after an upgrade, after a failed write, or when ranks fill the cache at once.
    """
    try:
        function.__qualname__ += f"_{_build_hash(function)}"
        return decorator(signature, cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        _warn_of_no_cache()
        return decorator(signature, error_model="numpy", **options)(function)


class Kernel:
    """A function that is compiled on first use and runs without the GIL."""

    #: Those defined so far, so that a benchmark can compile them before it starts a clock.
    all: ClassVar[list["Kernel"]] = []

    def __init__(self, signature: str, function: Callable[..., Any], **options: Any) -> None:
        self._compile: Any = partial(
            compile_cached, signature=signature, function=function, **options
        )
        self.all.append(self)
        _sources(_folder(function))  # Now, since an upgrade may come before the first call.

    @cached_property
    def compiled(self) -> Any:
        return self._compile(numba.njit, nogil=True)

    def __call__(self, *args: float) -> Any:
        return self.compiled(*args)


class Callback(Kernel):
    """A function that kernels call by its address."""

    @cached_property
    def compiled(self) -> Any:
        return self._compile(numba.cfunc)

    @property
    def address(self) -> int:
        return int(self.compiled.address)


def callback(signature: str, **options: Any) -> Callable[[Callable[..., Any]], Callback]:
    """Make a `Callback` of a function."""
    return partial(Callback, signature, **options)


def kernel(signature: str, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a `Kernel` of a function."""
    return partial(Kernel, signature, **options)


@cache
def has_float16() -> bool:
    """Whether the target converts float16 in hardware; LLVM would otherwise need a runtime."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return platform.machine() in ("aarch64", "arm64") or "+f16c" in features


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The memory at `address` as elements of `dtype`."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def address(_: Any, memory: Any) -> Any:
    """The inverse of `pointer`."""
    return types.int64(memory), lambda _, builder, __, args: builder.ptrtoint(args[0], _I64)


@intrinsic(prefer_literal=True)
def scratch(_: Any, count: Any, dtype: Any) -> Any:
    """A scratch buffer on the stack, with a constant number of elements."""

    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        element = context.get_data_type(dtype.dtype)
        buffer = cgutils.alloca_once(builder, element, size=count.literal_value)
        buffer.align = 64
        return buffer

    return types.CPointer(dtype.dtype)(count, dtype), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """memcpy between addresses."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(args[0], cgutils.voidptr_t), *map(_I32, (0, 3, 1))])

    return types.void(types.int64), generate


@inline
def prefetch(at: int, size: int) -> None:
    """Have bytes fetched while the core computes. They need not exist."""
    for line in range(at, at + size, 64):
        _prefetch(line)


def _conversion(source: Any, result: Any, convert: Callable[[Any, Any], Any]) -> Any:
    def typed(_: Any, value: Any) -> Any:
        return result(source), lambda _, builder, __, args: convert(builder, args[0])

    return intrinsic(typed)


bits_of = _conversion(types.float32, types.uint32, lambda b, x: b.bitcast(x, _I32))
float_of = _conversion(types.uint32, types.float32, lambda b, x: b.bitcast(x, ir.FloatType()))
from_float16 = _conversion(
    types.uint16, types.float32, lambda b, x: b.fpext(b.bitcast(x, ir.HalfType()), ir.FloatType())
)
to_float16 = _conversion(
    types.float32, types.uint16, lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), _I16)
)


#: The elements in each of the pieces that `interleaved` counts.
PIECE = 128
_STREAMS = 4


@inline
def pieces(size: int) -> int:
    """The number of turns that `interleaved` needs for so many elements."""
    return -(-size // (_STREAMS * PIECE)) * _STREAMS


@inline
def interleaved(turn: int, size: int) -> tuple[int, int]:
    """The start and length of a piece, from four stretches in turn. The length may be negative.

    A core fetches ahead in each stretch, and so has more of memory's latency overlapped.
    """
    start = (turn % _STREAMS * (pieces(size) // _STREAMS) + turn // _STREAMS) * PIECE
    return start, min(PIECE, size - start)


@inline
def overflow_bit(value: float) -> np.uint32:
    """The top bit is set if the exponent is all ones."""
    return np.uint32((bits_of(value) & 0x7F800000) + 0x00800000)


@inline
def put(target_at: int, count: int, values_at: int, scale: float, add: bool) -> None:
    """Write or `add` a multiple of some float32s."""
    target, values = pointer(target_at, np.float32), pointer(values_at, np.float32)
    if add:
        for i in range(count):
            target[i] += scale * values[i]
    else:
        for i in range(count):
            target[i] = scale * values[i]


@inline
def largest_magnitude(data_at: int, size: int) -> Any:
    """Magnitudes have the order of their bits, and a maximum of integers is a vector loop."""
    bits, largest = pointer(data_at, np.int32), np.int32(0)
    for i in range(size):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return float_of(np.uint32(largest))


@inline
def splitmix(counter: int) -> np.uint64:
    """The hash of SplitMix64."""
    x = np.uint64(counter) * np.uint64(_GOLDEN)
    x = (x ^ x >> np.uint64(30)) * np.uint64(_FIRST_MIX)
    x = (x ^ x >> np.uint64(27)) * np.uint64(_SECOND_MIX)
    return x ^ x >> np.uint64(31)


@inline
def from_bfloat16(value: Any) -> Any:
    return float_of(np.uint32(np.uint32(value) << 16))


@inline
def to_bfloat16(value: Any) -> Any:
    bits = bits_of(value)
    nearest_even = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> 16) & np.uint32(1))) >> 16
    return np.uint16(nearest_even) if value == value else np.uint16(0x7FC0)
