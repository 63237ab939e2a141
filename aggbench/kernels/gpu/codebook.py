"""Two bits for each element. A program takes one block."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import codebook
from aggbench.kernels.blocks import Part
from aggbench.kernels.gpu.primitives import (
    SMALLEST_SCALE,
    load,
    load_planes,
    magnitudes,
    put,
    square,
    store,
    store_planes,
)


@triton.jit
def _layout(size):
    block = tl.program_id(0).to(tl.int64)
    row, column = square()
    places = 4096 * block + 64 * row + column
    return block, tl.minimum(size - 4096 * block, 4096), places, places < size


@triton.jit
def _encode(data, size, means, packed, low, middle, high, SUBTRACT: tl.constexpr):
    """`low`, `middle` and `high` are the edges, in standard deviations."""
    block, length, places, mask = _layout(size)
    given, count = load(data + places, mask), length.to(tl.float32)
    largest = tl.max(magnitudes(given)).to(tl.float32, bitcast=True)
    values = given * tl.where(largest < SMALLEST_SCALE, 0.0, 1.0 / largest)
    mean = tl.sum(values) / count
    values = tl.where(mask, values - mean, 0.0)
    deviation = tl.sqrt(tl.sum(values * values) / tl.maximum(count - 1, 1.0))
    codes = (values > low * deviation).to(tl.int32) + (values > middle * deviation).to(tl.int32)
    codes = tl.where(mask, codes + (values > high * deviation).to(tl.int32), 0)
    store_planes(packed + 1024 * block, codes, (length + 63) // 64, 2)
    for code in tl.static_range(4):
        inside = mask & (codes == code)
        members = tl.maximum(tl.sum(inside.to(tl.float32)), 1.0)
        level = (mean + tl.sum(tl.where(inside, values, 0.0)) / members) * largest
        tl.store(means + 4 * block + code, level)
        given = tl.where(inside, given - level, given)
    if SUBTRACT:
        store(data + places, given, mask)


@triton.jit
def _decode(target, size, means, packed, alpha, ADD: tl.constexpr):
    block, length, places, mask = _layout(size)
    codes = load_planes(packed + 1024 * block, (length + 63) // 64, 2)
    put(target + places, alpha * tl.load(means + 4 * block + codes), mask, ADD)


def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    means, codes = codebook.fields(part)
    _encode[len(means),](data, len(data), means, codes, *codebook.EDGES, subtract, num_warps=8)


def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    means, codes = codebook.fields(part)
    _decode[len(means),](target, len(target), means, codes, float(alpha), add, num_warps=8)
