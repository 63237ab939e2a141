"""One bit for each element, and the mean magnitude of each block.

Element i is bit i % 8 of byte i // 8, set if it is negative.
"""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, masks, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import bits_of, callback, inline, pointer, prefetch
from aggbench.kernels.masks import LANES

BLOCK = blocks.SIGN_BLOCK


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


@Operation
def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    """Fill the message; with `subtract`, leave in `data` what the message does not carry."""
    scales, codes = blocks.fields(part, BLOCK, 1)
    lengths = (len(data) - BLOCK * torch.arange(len(scales), device=data.device)).clamp(max=BLOCK)
    scales.copy_(blocks.rows(data.to(blocks.wide(data)), BLOCK).abs().div_(lengths[:, None]).sum(1))
    signs = blocks.rows(data, 8).signbit().view(torch.uint8)
    codes[:] = (signs << _places(data)).sum(1, dtype=torch.uint8)
    if subtract:
        decode.reference(data, part, bits, -1.0, True)


@Operation
def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    scales, codes = blocks.fields(part, BLOCK, 1)
    signs = blocks.rows((codes[:, None] >> _places(codes) & 1).view(-1)[: len(target)], BLOCK)
    scales = scales.to(blocks.wide(target))[:, None] * alpha
    values = torch.where(signs.view(torch.bool), -scales, scales).view(-1)[: len(target)]
    target.add_(values) if add else target.copy_(values)


@inline
def _put(target_at: int, size: int, codes_at: int, value: float, add: bool) -> None:
    target, codes = pointer(target_at, np.float32), pointer(codes_at, np.uint8)
    for word in range(size // LANES):
        prefetch(target_at + 4 * LANES * (word + 16), 4 * LANES)
        masks.put_signed(target_at + 4 * LANES * word, codes_at + LANES // 8 * word, value, add)
    for i in range(size // LANES * LANES, size):
        signed = -value if codes[i // 8] >> (i % 8) & 1 else value
        target[i] = target[i] + signed if add else signed


@callback(tiles.SIGNATURE, fastmath={"reassoc", "nsz"})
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
        data, codes = pointer(at, np.float32), pointer(codes_at + start // 8, np.uint8)
        scale, share = np.float32(0), np.float32(1 / length)
        for i in range(length):
            scale += abs(data[i]) * share
        scales[start // BLOCK] = scale
        for word in range(length // LANES):
            masks.store_signs(codes_at + (start + LANES * word) // 8, at + 4 * LANES * word)
        for i in range(length // LANES * LANES, length):
            earlier = codes[i // 8] if i % 8 else 0
            codes[i // 8] = earlier | (bits_of(data[i]) >> 31) << (i % 8)
        if subtract:
            _put(at, length, codes_at + start // 8, -scale, True)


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
        value = alpha * scales[start // BLOCK]
        _put(target_at + 4 * start, min(BLOCK, size - start), codes_at + start // 8, value, add)


tiles.register("sign", encode, encode_tile, decode, decode_tile)
