"""One bit for each element. A program takes one block, as rows of the eight that share a byte."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks


@triton.jit
def _layout(BLOCK: tl.constexpr):
    """The block's bytes, and the elements in each."""
    rows = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    return rows, rows[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def _encode(data, size, scales, codes, SUBTRACT: tl.constexpr, BLOCK: tl.constexpr):
    rows, places = _layout(BLOCK)
    values = tl.load(data + places, mask=places < size, other=0.0)
    length = tl.minimum(size - tl.program_id(0).to(tl.int64) * BLOCK, BLOCK).to(tl.float32)
    scale = tl.sum(tl.abs(values) * (1.0 / length))
    tl.store(scales + tl.program_id(0), scale)
    negative = values.to(tl.int32, bitcast=True) < 0
    packed = tl.sum(negative.to(tl.int32) << tl.arange(0, 8)[None, :], axis=1)
    tl.store(codes + rows, packed.to(tl.uint8), mask=rows * 8 < size)
    if SUBTRACT:
        tl.store(data + places, values - tl.where(negative, -scale, scale), mask=places < size)


@triton.jit
def _decode(target, size, scales, codes, alpha, ADD: tl.constexpr, BLOCK: tl.constexpr):
    rows, places = _layout(BLOCK)
    packed = tl.load(codes + rows, mask=rows * 8 < size, other=0).to(tl.int32)
    scale = alpha * tl.load(scales + tl.program_id(0))
    values = tl.where((packed[:, None] >> tl.arange(0, 8)[None, :] & 1) != 0, -scale, scale)
    if ADD:
        values += tl.load(target + places, mask=places < size, other=0.0)
    tl.store(target + places, values, mask=places < size)


def encode(data: Tensor, message: Tensor, subtract: bool) -> None:
    scales, codes = blocks.fields(message, len(data), blocks.SIGN_BLOCK)
    _encode[len(scales),](data, len(data), scales, codes, subtract, blocks.SIGN_BLOCK)


def decode(target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
    scales, codes = blocks.fields(message, len(target), blocks.SIGN_BLOCK)
    _decode[len(scales),](target, len(target), scales, codes, float(alpha), add, blocks.SIGN_BLOCK)
