"""One bit for each element. A program takes one block, as rows of the eight that share a byte."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks
from aggbench.kernels.blocks import Part
from aggbench.kernels.gpu.primitives import load, put, store


@triton.jit
def _layout(BLOCK: tl.constexpr):
    """The block's bytes, and the elements in each."""
    rows = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    return rows, rows[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def _encode(data, size, scales, codes, SUBTRACT: tl.constexpr, BLOCK: tl.constexpr):
    rows, places = _layout(BLOCK)
    values = load(data + places, places < size)
    length = tl.minimum(size - tl.program_id(0).to(tl.int64) * BLOCK, BLOCK).to(tl.float32)
    scale = tl.sum(tl.abs(values) * (1.0 / length))
    tl.store(scales + tl.program_id(0), scale)
    negative = values.to(tl.int32, bitcast=True) < 0
    packed = tl.sum(negative.to(tl.int32) << tl.arange(0, 8)[None, :], axis=1)
    tl.store(codes + rows, packed.to(tl.uint8), mask=rows * 8 < size)
    if SUBTRACT:
        store(data + places, values - tl.where(negative, -scale, scale), places < size)


@triton.jit
def _decode(target, size, scales, codes, alpha, ADD: tl.constexpr, BLOCK: tl.constexpr):
    rows, places = _layout(BLOCK)
    packed = tl.load(codes + rows, mask=rows * 8 < size, other=0).to(tl.int32)
    scale = alpha * tl.load(scales + tl.program_id(0))
    values = tl.where((packed[:, None] >> tl.arange(0, 8)[None, :] & 1) != 0, -scale, scale)
    put(target + places, values, places < size, ADD)


def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    scales, codes = blocks.fields(part, blocks.SIGN_BLOCK, 1)
    _encode[len(scales),](data, len(data), scales, codes, subtract, blocks.SIGN_BLOCK)


def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    scales, codes = blocks.fields(part, blocks.SIGN_BLOCK, 1)
    _decode[len(scales),](target, len(target), scales, codes, float(alpha), add, blocks.SIGN_BLOCK)
