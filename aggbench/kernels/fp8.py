"""A cast to float8_e4m3fn, after scaling each block's largest magnitude to that format's, 448."""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import (
    bits_of,
    callback,
    float_of,
    inline,
    largest_magnitude,
    pointer,
    prefetch,
)

BLOCK, _SMALLEST, _LARGEST = 512, blocks.SMALLEST_SCALE, 448.0

# Below the smallest normal number, codes count steps of 2⁻⁹.
_NORMAL, _STEP = np.float32(2**-6), np.float32(2**-9)
# The difference between the two formats' exponent biases, at the exponent's place in a code.
_REBIAS = (127 - 7) << 3


@Operation
def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    """Fill the message; with `subtract`, leave in `data` what the message does not carry."""
    scales, codes = blocks.fields(part, BLOCK, 8)
    rows = blocks.rows(data.to(blocks.wide(data)), BLOCK)
    scales.copy_(rows.abs().amax(1))
    scales.masked_fill_(scales < _SMALLEST, 0)
    rows = rows * torch.where(scales > 0, torch.full_like(scales, _LARGEST) / scales, 0)[:, None]
    codes[:] = rows.view(-1)[: len(data)].to(torch.float8_e4m3fn).view(torch.uint8)
    if subtract:
        decode.reference(data, part, bits, -1.0, True)


@Operation
def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    scales, codes = blocks.fields(part, BLOCK, 8)
    rows = blocks.rows(codes.view(torch.float8_e4m3fn).to(blocks.wide(target)), BLOCK)
    values = (rows * (scales.to(blocks.wide(target)) / _LARGEST * alpha)[:, None]).view(-1)[
        : len(target)
    ]
    target.add_(values) if add else target.copy_(values)


@inline
def _to_code(value: float) -> np.uint8:
    """To nearest, with ties to even. The value is at most 448, give or take a rounding."""
    bits = bits_of(abs(value))
    normal = np.uint32(bits + np.uint32(0x7FFFF) + ((bits >> 20) & 1)) >> 20
    # The sum's last place is worth one step.
    subnormal = bits_of(abs(value) + np.float32(2**14))
    code = np.uint8(subnormal) if abs(value) < _NORMAL else np.uint8(normal - _REBIAS)
    return np.uint8(code | (bits_of(value) >> 24) & 0x80)


@inline
def _from_code(code: np.uint8) -> float:
    field = np.int32(code & 0x7F)
    size = np.float32(field) * _STEP if field < 8 else float_of(np.uint32((field + _REBIAS) << 20))
    return float_of(np.uint32(bits_of(size) | np.uint32(code & 0x80) << 24))


@inline
def _put(target_at: int, length: int, codes_at: int, step: float, add: bool) -> None:
    target, codes = pointer(target_at, np.float32), pointer(codes_at, np.uint8)
    if add:
        for i in range(length):
            target[i] += _from_code(codes[i]) * step
    else:
        for i in range(length):
            target[i] = _from_code(codes[i]) * step


@callback(tiles.SIGNATURE)
def encode_tile(
    data_at: int,
    size: int,
    message_at: int,
    origin: int,
    bits: int,
    seed: int,
    alpha: float,
    subtract: bool,
    first: int,
    stop: int,
) -> None:
    scales, codes_at = pointer(message_at, np.float32), message_at + 4 * -(-size // BLOCK)
    for start in range(first, stop, BLOCK):
        at, length = data_at + 4 * start, min(BLOCK, size - start)
        data, codes = pointer(at, np.float32), pointer(codes_at + start, np.uint8)
        scale = largest_magnitude(at, length)
        scales[start // BLOCK] = scale = np.float32(0) if scale < _SMALLEST else scale
        inverse = np.float32(_LARGEST) / scale if scale > 0 else np.float32(0)
        prefetch(at + 8 * BLOCK, 4 * BLOCK)
        for i in range(length):
            codes[i] = _to_code(data[i] * inverse)
        if subtract:
            _put(at, length, codes_at + start, -scale / np.float32(_LARGEST), True)


@callback(tiles.SIGNATURE)
def decode_tile(
    target_at: int,
    size: int,
    message_at: int,
    origin: int,
    bits: int,
    seed: int,
    alpha: float,
    add: bool,
    first: int,
    stop: int,
) -> None:
    scales, codes_at = pointer(message_at, np.float32), message_at + 4 * -(-size // BLOCK)
    for start in range(first, stop, BLOCK):
        prefetch(target_at + 4 * (start + 2 * BLOCK), 4 * BLOCK)
        step = scales[start // BLOCK] / np.float32(_LARGEST) * alpha
        _put(target_at + 4 * start, min(BLOCK, size - start), codes_at + start, step, add)


tiles.register("fp8", encode, encode_tile, decode, decode_tile)
