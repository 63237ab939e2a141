"""EDEN. A program rotates and rounds one block."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import blocks, eden, hadamard
from aggbench.kernels.blocks import Part
from aggbench.kernels.gpu.hadamard import launches, layout, rotated
from aggbench.kernels.gpu.primitives import (
    SMALLEST_SCALE,
    load,
    load_planes,
    magnitudes,
    put,
    store,
    store_planes,
)


@triton.jit(do_not_specialize=["words"])
def _encode(
    data, size, origin, seed, scales, packed, table, first, start, words,
    BITS: tl.constexpr, UNBIASED: tl.constexpr, SUBTRACT: tl.constexpr,
):  # fmt: skip
    begin, places, mask = layout(start, words)
    given, length = load(data + places, mask & (places < size)), 64.0 * words
    largest = tl.max(magnitudes(given)).to(tl.float32, bitcast=True)
    values = given * tl.where(largest < SMALLEST_SCALE, 0.0, 1.0 / largest)
    root = tl.sqrt(tl.sum(values * values) / length)
    values *= tl.where(root == 0, 0.0, 1.0 / root)
    values = rotated(values, tl.load(seed), origin + begin, words, False)
    codes = tl.zeros([64, 64], tl.int32)
    for edge in tl.static_range((1 << BITS) - 1):
        codes += (values > tl.load(table + (1 << BITS) + edge)).to(tl.int32)
    store_planes(packed + begin // 8 * BITS, codes, words, BITS)
    rounded = tl.where(mask, tl.load(table + codes), 0.0)
    along = tl.sum(rounded * values)
    share = length / along if UNBIASED else along / tl.sum(rounded * rounded)
    scale = tl.where(root == 0, 0.0, largest * (root * share))
    tl.store(scales + first + tl.program_id(0), scale)
    if SUBTRACT:
        sent = scale * rotated(rounded, tl.load(seed), origin + begin, words, True)
        store(data + places, given - sent, mask & (places < size))


@triton.jit(do_not_specialize=["words"])
def _decode(
    target, size, origin, seed, scales, packed, table, first, start, words, alpha,
    BITS: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    begin, places, mask = layout(start, words)
    codes = load_planes(packed + begin // 8 * BITS, words, BITS)
    rounded = tl.where(mask, tl.load(table + codes), 0.0)
    values = rotated(rounded, tl.load(seed), origin + begin, words, True)
    scale = alpha * tl.load(scales + first + tl.program_id(0))
    put(target + places, scale * values, mask & (places < size), ADD)


def _launch(
    kernel: triton.JITFunction, data: Tensor, part: Part, bits: int, *options: float
) -> None:
    arguments = (
        data,
        len(data),
        part.origin,
        *eden.fields(part, bits),
        eden.table(bits, data.device),
    )
    for programs, *section in launches(blocks.count(len(data), 64) * 64):
        kernel[programs,](*arguments, *section, *options, num_warps=8)


def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    eden.fields(part, bits)[0].fill_((seed or 0) % hadamard.SEEDS)
    _launch(_encode, data, part, bits, bits, seed is not None, subtract)


def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    _launch(_decode, target, part, bits, float(alpha), bits, add)
