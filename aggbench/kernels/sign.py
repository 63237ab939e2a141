"""One bit for each element, and the mean magnitude of each block.

Element i is bit i % 8 of byte i // 8, set if it is negative.
"""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, masks
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import bits_of, inline, kernel, pointer
from aggbench.kernels.masks import LANES

BLOCK = blocks.SIGN_BLOCK


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


@Operation
def encode(data: Tensor, message: Tensor, subtract: bool) -> None:
    """Fill `message`; with `subtract`, leave in `data` what the message does not carry."""
    scales, codes = blocks.fields(message, len(data), BLOCK)
    lengths = (len(data) - BLOCK * torch.arange(len(scales), device=data.device)).clamp(max=BLOCK)
    scales.copy_(blocks.rows(data, BLOCK).abs().div_(lengths[:, None]).sum(1))
    signs = blocks.rows(data, 8).signbit().view(torch.uint8)
    codes[: len(signs)] = (signs << _places(data)).sum(1, dtype=torch.uint8)
    if subtract:
        decode.reference(data, message, -1.0, True)


@Operation
def decode(target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    scales, codes = blocks.fields(message, len(target), BLOCK)
    signs = blocks.rows((codes[:, None] >> _places(codes) & 1).view(-1)[: len(target)], BLOCK)
    scales = scales.to(target.dtype)[:, None] * alpha
    values = torch.where(signs.view(torch.bool), -scales, scales).view(-1)[: len(target)]
    target.add_(values) if add else target.copy_(values)


@inline
def _put(target_at: int, size: int, codes_at: int, value: float, add: bool) -> None:
    target, codes = pointer(target_at, np.float32), pointer(codes_at, np.uint8)
    for word in range(size // LANES):
        masks.put_signed(target_at + 4 * LANES * word, codes_at + LANES // 8 * word, value, add)
    for i in range(size // LANES * LANES, size):
        signed = -value if codes[i // 8] >> (i % 8) & 1 else value
        target[i] = target[i] + signed if add else signed


@kernel("void(i8, i8, i8, b1, i8, i8)", fastmath={"reassoc", "nsz"})
def _encode(
    data_at: int, size: int, message_at: int, subtract: bool, first: int, stop: int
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


@kernel("void(i8, i8, i8, f4, b1, i8, i8)")
def _decode(
    target_at: int, size: int, message_at: int, alpha: float, add: bool, first: int, stop: int
) -> None:
    scales, codes_at = pointer(message_at, np.float32), message_at + 4 * -(-size // BLOCK)
    for start in range(first, stop, BLOCK):
        value = alpha * scales[start // BLOCK]
        _put(target_at + 4 * start, min(BLOCK, size - start), codes_at + start // 8, value, add)


@encode.fused()
def _encode_fused(data: Tensor, message: Tensor, subtract: bool) -> None:
    blocks.run(_encode, BLOCK, data, message, subtract)


@decode.fused()
def _decode_fused(target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
    blocks.run(_decode, BLOCK, target, message, alpha, add)


@encode.on_gpu
def _encode_gpu(data: Tensor, message: Tensor, subtract: bool) -> None:
    from aggbench.kernels import gpu

    gpu.sign.encode(data, message, subtract)


@decode.on_gpu
def _decode_gpu(target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
    from aggbench.kernels import gpu

    gpu.sign.decode(target, message, alpha, add)
