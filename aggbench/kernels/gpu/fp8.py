"""The cast to float8_e4m3fn, in integer arithmetic, which GPUs before Ada have too."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks
from aggbench.kernels.blocks import Part
from aggbench.kernels.gpu.primitives import SMALLEST_SCALE, load, magnitudes, put, store

_GROUP, _BLOCK = tl.constexpr(4), tl.constexpr(blocks.QSGD_BLOCK)
_REBIAS = tl.constexpr((127 - 7) << 3)


@triton.jit
def _layout(size):
    block = (tl.program_id(0).to(tl.int64) * _GROUP + tl.arange(0, _GROUP))[:, None]
    places = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return block, block * _BLOCK < size, places, places < size


@triton.jit
def _from_codes(codes):
    field = codes & 0x7F
    normal = ((field + _REBIAS) << 20).to(tl.float32, bitcast=True)
    sizes = tl.where(field < 8, field.to(tl.float32) * 0.001953125, normal)
    return tl.where(codes > 0x7F, -sizes, sizes)


@triton.jit
def _encode(data, size, scales, packed, SUBTRACT: tl.constexpr):
    block, exists, places, mask = _layout(size)
    values = load(data + places, mask)
    scale = tl.max(magnitudes(values), 1, keep_dims=True).to(tl.float32, bitcast=True)
    scale = tl.where(scale < SMALLEST_SCALE, 0.0, scale)
    tl.store(scales + block, scale, mask=exists)
    inverse = tl.where(scale > 0, tl.div_rn(tl.full(scale.shape, 448, tl.float32), scale), 0.0)
    bits = magnitudes(values * inverse)
    sizes = bits.to(tl.float32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - _REBIAS
    # Below 2⁻⁶ codes count steps of 2⁻⁹, which is the last place of this sum.
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True)
    codes = tl.where(sizes < 0.015625, subnormal, normal) & 0x7F
    codes |= values.to(tl.int32, bitcast=True) >> 24 & 0x80
    tl.store(packed + places, codes.to(tl.uint8), mask=mask)
    if SUBTRACT:
        store(data + places, values - _from_codes(codes) * (scale / 448), mask)


@triton.jit
def _decode(target, size, scales, packed, alpha, ADD: tl.constexpr):
    block, exists, places, mask = _layout(size)
    codes = tl.load(packed + places, mask=mask, other=0).to(tl.int32)
    step = tl.load(scales + block, mask=exists, other=0.0) / 448 * alpha
    put(target + places, _from_codes(codes) * step, mask, ADD)


def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    scales, codes = blocks.fields(part, _BLOCK.value, 8)
    _encode[triton.cdiv(len(scales), _GROUP.value),](data, len(data), scales, codes, subtract)


def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    scales, codes = blocks.fields(part, _BLOCK.value, 8)
    programs = triton.cdiv(len(scales), _GROUP.value)
    _decode[programs,](target, len(target), scales, codes, float(alpha), add)
