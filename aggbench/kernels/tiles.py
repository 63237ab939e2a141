"""Runs the quantizers' kernels on layers where they lie, one tile at a time.

A tile is accumulated, checked, encoded or decoded while it is in the first-level cache. A kernel
sees it in float32, whatever the layers' dtype and wherever they end.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from aggbench.kernels.blocks import Part
from aggbench.kernels.dense import accumulate_piece
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import (
    PIECE,
    Callback,
    address,
    inline,
    kernel,
    pointer,
    prefetch,
    put,
    scratch,
)
from aggbench.kernels.layers import over_layers, suit, write

#: A multiple of every quantizer's block.
TILE = 4096

#: That of a quantizer's kernels. They take `data_at`, where the message's first element would lie,
#: then the fields of a `Job` after its kernel, and then the first element and the end.
SIGNATURE = "void(i8, i8, i8, i8, i8, i8, f4, b1, i8, i8)"
_FIELDS = 8


class Job(NamedTuple):
    """One encoding or decoding.

    Attributes:
        seed: for an encoding's random draws, or None for the contractive form.
        alpha: a decoding's factor.
        updates: a decoding adds to the data, and an encoding subtracts from it.
    """

    kernel: Callback
    part: Part
    bits: int
    seed: int | None = None
    alpha: float = 1.0
    updates: bool = False

    @property
    def fields(self) -> tuple[int, ...]:
        (message, size, origin), seed = self.part, -1 if self.seed is None else self.seed % 2**62
        alpha = int(np.float32(self.alpha).view(np.uint32))
        return (
            self.kernel.address,
            size,
            message.data_ptr(),
            origin,
            self.bits,
            seed,
            alpha,
            self.updates,
        )


@intrinsic
def _call(_: Any, job_at: Any, data_at: Any, first: Any, stop: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        word = ir.IntType(64)
        job = builder.inttoptr(args[0], word.as_pointer())
        at, *fields, alpha, updates = (
            builder.load(builder.gep(job, [word(i)])) for i in range(_FIELDS)
        )
        alpha = builder.bitcast(builder.trunc(alpha, ir.IntType(32)), ir.FloatType())
        given = [args[1], *fields, alpha, builder.trunc(updates, ir.IntType(8)), *args[2:]]
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(builder.inttoptr(at, signature.as_pointer()), given)

    return types.void(*[types.int64] * 4), generate


@inline
def _move(
    layers: Any, offset: int, width: int, data_at: int, length: int, keep: float, reads: bool
) -> np.uint32:
    """Accumulate a tile from the layers, or else write it to them. It begins at their `offset`."""
    overflows, buffer, layer, done = np.uint32(0), scratch(PIECE, np.float32), 0, 0
    while done < length:
        at, run = (
            layers[layer] + width * offset,
            min(PIECE, length - done, layers[layer + 1] - offset),
        )
        piece_at = data_at + 4 * done
        prefetch(at + 4 * width * PIECE, width * PIECE)
        if reads:
            prefetch(piece_at + 16 * PIECE, 4 * PIECE * (keep != 0))
            overflows |= accumulate_piece(piece_at, at, run, width, keep, buffer)
        elif width == 4:
            put(at, run, piece_at, np.float32(1), False)
        else:
            write(at, run, width, pointer(piece_at, np.float32))
        done, offset = done + run, offset + run
        if offset == layers[layer + 1]:
            layer, offset = layer + 2, 0
    return np.uint32(overflows)


@kernel("b1(i8, i8, i8, i8, i8, i8, i8, f4, b1, b1)")
def _run(
    table_at: int,
    count: int,
    width: int,
    first: int,
    jobs_at: int,
    jobs: int,
    residual_at: int,
    keep: float,
    reads: bool,
    writes: bool,
) -> bool:
    stop, offset, finite, spare_at = first, 0, True, address(scratch(TILE, np.float32))
    for layer in range(count):
        stop += pointer(table_at, np.int64)[2 * layer + 1]
    for start in range(first, stop, TILE):
        while offset >= pointer(table_at, np.int64)[1]:
            table_at, offset = table_at + 16, offset - pointer(table_at, np.int64)[1]
        layers, length = pointer(table_at, np.int64), min(TILE, stop - start)
        is_in_place = width == 4 and offset + length <= layers[1]
        data_at = layers[0] + 4 * offset if is_in_place else spare_at
        data_at = residual_at + 4 * start if residual_at else data_at
        if reads and _move(layers, offset, width, data_at, length, keep, True) >> 31:
            finite, data = False, pointer(data_at, np.float32)
            for i in range(length):
                data[i] = 0
        for job in range(jobs):
            _call(jobs_at + 8 * _FIELDS * job, data_at - 4 * start, start, start + length)
        if writes and not is_in_place:
            _move(layers, offset, width, data_at, length, keep, False)
        offset += length
    return finite


def run(
    layers: list[Tensor],
    jobs: list[Job],
    *,
    reads: bool = False,
    writes: bool = False,
    residual: Tensor | None = None,
    keep: float = 0,
) -> bool:
    """Do the jobs in turn on each tile, and say whether all that was read is finite.

    A tile that is not finite is set to zero first. One float32 tensor is always worked on in place.

    Args:
        reads, writes: whether a tile comes from the layers, and whether it goes to them.
        residual, keep: the jobs work on residual = keep · residual + layers.
    """
    fields = array("q", [field for job in jobs for field in job.fields])
    source = 0 if residual is None else residual.data_ptr(), keep
    arguments = fields.buffer_info()[0], len(jobs), *source, reads, writes
    return all(over_layers(layers, lambda *stretch: _run(*stretch, *arguments), TILE))


def register(
    name: str,
    encode: Operation[..., None],
    encode_tile: Callback,
    decode: Operation[..., None],
    decode_tile: Callback,
) -> None:
    """Make a quantizer's kernels the fused versions of its operations, beside those in `gpu`."""
    for operation in (encode, decode):
        operation.on_gpu(name, lambda data, *_: suit([data]))

    @encode.fused()
    def _(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
        run([data], [Job(encode_tile, part, bits, seed, 1, subtract)])

    @decode.fused()
    def _(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
        run([target], [Job(decode_tile, part, bits, None, alpha, add)])
