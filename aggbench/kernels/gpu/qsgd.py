"""Rounding to a few bits. A program takes several blocks, each as planes of bits over its bytes.

A last block that is short has narrower planes, so it gets a launch of its own.
"""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks
from aggbench.kernels.blocks import Part
from aggbench.kernels.gpu.primitives import SMALLEST_SCALE, load, magnitudes, put, splitmix, store
from aggbench.kernels.qsgd import counter_of

_GROUP = 4
_BLOCK = tl.constexpr(blocks.QSGD_BLOCK)


@triton.jit
def _layout(first, end, length, BITS: tl.constexpr, WHOLE: tl.constexpr, GROUP: tl.constexpr):
    """Blocks from `first` to `end`, of `length` elements: as (block, plane, byte), and masks."""
    block = first + tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)
    block, exists = block[:, None, None], block[:, None, None] < end
    plane = tl.arange(0, 8 // BITS)[None, :, None]
    byte = tl.arange(0, _BLOCK * BITS // 8)[None, None, :]
    if WHOLE:
        within = plane * (_BLOCK * BITS // 8) + byte
        has_byte, has_element = exists & (byte >= 0), exists & (within >= 0)
    else:
        width = (length * BITS + 7) // 8
        within = plane * width + byte
        has_byte = exists & (byte < width)
        has_element = has_byte & (within < length)
    return block, exists, within, has_element, block * (_BLOCK * BITS // 8) + byte, has_byte, plane


@triton.jit
def _noise(counter, within):
    """The CPU kernel's draws: equal steps round a circle, from SplitMix64 of a block's counter."""
    x = splitmix(counter)
    angle = x.to(tl.uint32) + within.to(tl.uint32) * (x >> 32).to(tl.uint32)
    return (angle >> 8).to(tl.float32) * 5.9604644775390625e-08


@triton.jit(do_not_specialize=["seed"])
def _encode(
    data, scales, packed, first, end, length, seed,
    BITS: tl.constexpr, WHOLE: tl.constexpr, GROUP: tl.constexpr,
    RANDOM: tl.constexpr, SUBTRACT: tl.constexpr,
):  # fmt: skip
    block, exists, within, has_element, byte, has_byte, plane = _layout(
        first, end, length, BITS, WHOLE, GROUP
    )
    levels: tl.constexpr = (1 << (BITS - 1)) - 1.0
    places = data + block * _BLOCK + within
    values = load(places, has_element)
    sizes = magnitudes(values)
    scale = tl.max(tl.max(sizes, 2, keep_dims=True), 1, keep_dims=True).to(tl.float32, bitcast=True)
    scale = tl.where(scale < SMALLEST_SCALE, 0.0, scale)
    tl.store(scales + block, scale, mask=exists)
    inverse = tl.where(scale > 0, tl.div_rn(tl.full(scale.shape, levels, tl.float32), scale), 0.0)
    offset = levels + _noise(seed + block * _BLOCK, within) if RANDOM else levels + 0.5
    steps = values * inverse + offset
    steps = tl.minimum(tl.where(steps > 0, steps, 0.0), 2 * levels)
    codes = tl.where(has_element, steps.to(tl.int32), 0)
    merged = tl.sum(codes << plane * BITS, 1, keep_dims=True)
    tl.store(packed + byte, merged.to(tl.uint8), mask=has_byte)
    if SUBTRACT:
        sent = (codes.to(tl.float32) - levels) * (scale / levels)
        store(places, values - sent, has_element)


@triton.jit
def _decode(
    target, scales, packed, first, end, length, alpha,
    BITS: tl.constexpr, WHOLE: tl.constexpr, GROUP: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    block, exists, within, has_element, byte, has_byte, plane = _layout(
        first, end, length, BITS, WHOLE, GROUP
    )
    levels: tl.constexpr = (1 << (BITS - 1)) - 1.0
    codes = tl.load(packed + byte, mask=has_byte, other=0).to(tl.int32) >> plane * BITS
    step = tl.load(scales + block, mask=exists, other=0.0) / levels * alpha
    values = ((codes & (1 << BITS) - 1).to(tl.float32) - levels) * step
    put(target + block * _BLOCK + within, values, has_element, ADD)


def _launches(size: int) -> Iterator[tuple[int, tuple[int, int, int], tuple[bool, int]]]:
    """The programs, the blocks with their length, and whether they are whole and how grouped."""
    whole, rest = divmod(size, blocks.QSGD_BLOCK)
    if whole:
        yield triton.cdiv(whole, _GROUP), (0, whole, blocks.QSGD_BLOCK), (True, _GROUP)
    if rest:
        yield 1, (whole, whole + 1, rest), (False, 1)


def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    fields = blocks.fields(part, blocks.QSGD_BLOCK, bits)
    counter = counter_of(seed or 0, part)
    for programs, span, form in _launches(len(data)):
        _encode[programs,](data, *fields, *span, counter, bits, *form, seed is not None, subtract)


def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    fields = blocks.fields(part, blocks.QSGD_BLOCK, bits)
    for programs, span, form in _launches(len(target)):
        _decode[programs,](target, *fields, *span, float(alpha), bits, *form, add)
