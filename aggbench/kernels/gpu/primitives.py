"""What several kernels share: float32 views of bfloat16, a hash, a search, and bit planes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks

SMALLEST_SCALE = tl.constexpr(blocks.SMALLEST_SCALE)


@triton.jit
def load(places, mask):
    """In float32, with zeros outside the mask."""
    if places.dtype.element_ty == tl.bfloat16:
        bits = tl.load(places.to(tl.pointer_type(tl.int16)), mask=mask, other=0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(places, mask=mask, other=0.0)
    return values


@triton.jit
def store(places, values, mask):
    """To nearest, with ties to even. Triton's interpreter would round a cast otherwise."""
    if places.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(places.to(tl.pointer_type(tl.int16)), rounded.to(tl.int16), mask=mask)
    else:
        tl.store(places, values, mask=mask)


@triton.jit
def put(places, values, mask, ADD: tl.constexpr):
    if ADD:
        values += load(places, mask)
    store(places, values, mask)


@triton.jit
def magnitudes(values):
    """As integers, which have the same order, and among which a NaN is the largest."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def splitmix(counter):
    """The hash of SplitMix64."""
    x = counter.to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    x = (x ^ x >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


def table_of(rows: Sequence[tuple[int, ...]], device: torch.device) -> Tensor:
    """For `find_row`. The copy does not wait for the device."""
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


@triton.jit
def find_row(table, count, FIELDS: tl.constexpr):
    """This program's row, and its place among that row's. A row begins with its first program."""
    low, high = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32) + count - 1
    while low < high:
        middle = (low + high + 1) // 2
        has_begun = tl.load(table + FIELDS * middle) <= tl.program_id(0)
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle - 1)
    return table + FIELDS * low, tl.program_id(0) - tl.load(table + FIELDS * low)


@triton.jit
def square():
    """The rows and the columns of a block of 64 × 64."""
    return tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]


@triton.jit
def store_planes(packed, codes, words, BITS: tl.constexpr):
    """The first `words` rows of a square of codes, in the format of `planes`."""
    codes, byte = tl.reshape(codes, 512, 8), tl.arange(0, 512)
    for plane in tl.static_range(BITS):
        merged = tl.sum((codes >> BITS - 1 - plane & 1) << tl.arange(0, 8)[None, :], 1)
        places = packed + (byte // 8 * BITS + plane) * 8 + byte % 8
        tl.store(places, merged.to(tl.uint8), mask=byte // 8 < words)


@triton.jit
def load_planes(packed, words, BITS: tl.constexpr):
    row, column = square()
    codes = tl.zeros([64, 64], tl.int32)
    for plane in tl.static_range(BITS):
        byte = tl.load(packed + (row * BITS + plane) * 8 + column // 8, mask=row < words, other=0)
        codes = 2 * codes + (byte.to(tl.int32) >> column % 8 & 1)
    return codes
