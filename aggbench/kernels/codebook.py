"""Two bits for each element, which choose among the means of four bins of its block.

A message has each block's four means in float32, and then the codes as `planes`.
"""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, planes, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import (
    address,
    bits_of,
    callback,
    float_of,
    inline,
    largest_magnitude,
    pointer,
    prefetch,
    put,
    scratch,
)
from aggbench.kernels.planes import WORD

BLOCK, _SMALLEST = 4096, blocks.SMALLEST_SCALE

# In standard deviations from the mean: rounding to −2, −1, 0 or 1 times 1.5 of them.
EDGES = (-2.25, -0.75, 0.75)


def message_bytes(size: int) -> int:
    return 16 * blocks.count(size, BLOCK) + planes.code_bytes(size, 2)


def fields(part: Part) -> tuple[Tensor, Tensor]:
    """Views of the means and of the codes."""
    means, codes = part.message[: message_bytes(part.size)].tensor_split(
        [16 * blocks.count(part.size, BLOCK)]
    )
    return means.view(torch.float32).view(-1, 4), codes


@Operation
def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    """Fill the message; with `subtract`, leave in `data` what the message does not carry."""
    means, packed = fields(part)
    rows = blocks.rows(data.to(blocks.wide(data)), BLOCK)
    is_real = blocks.rows(rows.new_ones(len(data)), BLOCK)
    largest, lengths = rows.abs().amax(1, keepdim=True), is_real.sum(1, keepdim=True)
    rows = rows * torch.where(largest < _SMALLEST, 0, 1 / largest)
    middle = rows.sum(1, keepdim=True) / lengths
    rows = (rows - middle) * is_real
    deviation = (rows.square().sum(1, keepdim=True) / (lengths - 1).clamp(min=1)).sqrt()
    codes = torch.stack([rows > edge * deviation for edge in EDGES]).sum(0, dtype=torch.uint8)
    for code in range(4):
        inside = (codes == code) * is_real
        offset = (rows * inside).sum(1) / inside.sum(1).clamp(min=1)
        means[:, code] = (middle[:, 0] + offset) * largest[:, 0]
    packed.copy_(planes.pack(codes.view(-1)[: len(data)], 2))
    if subtract:
        decode.reference(data, part, bits, -1.0, True)


@Operation
def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    means, packed = fields(part)
    codes = blocks.rows(planes.unpack(packed, 2), BLOCK).long()
    values = (means.to(blocks.wide(target)) * alpha).gather(1, codes).view(-1)[: len(target)]
    target.add_(values) if add else target.copy_(values)


@inline
def _put(
    target_at: int, length: int, codes_at: int, means_at: int, alpha: float, add: bool, work_at: int
) -> None:
    for word in range(-(-length // WORD)):
        planes.decode_word(work_at + 4 * WORD * word, codes_at + 16 * word, means_at, 2)
    put(target_at, length, work_at, alpha, add)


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
    values, edges = scratch(BLOCK, np.float32), scratch(3, np.float32)
    zero, one = np.float32(0), np.float32(1)
    for start in range(first, stop, BLOCK):
        at, length = data_at + 4 * start, min(BLOCK, size - start)
        means_at = message_at + 16 * (start // BLOCK)
        codes_at = message_at + 16 * -(-size // BLOCK) + start // 4
        data, means = pointer(at, np.float32), pointer(means_at, np.float32)
        largest = largest_magnitude(at, length)
        inverse, middle, squares = zero if largest < _SMALLEST else one / largest, zero, zero
        for i in range(length):
            values[i] = data[i] * inverse
        for i in range(length):
            middle += values[i]
        middle /= np.float32(length)
        for i in range(length):
            values[i] -= middle
            squares += values[i] * values[i]
        for i in range(length, -(-length // WORD) * WORD):
            values[i] = -np.inf
        deviation = np.sqrt(squares / np.float32(max(1, length - 1)))
        for code in range(3):
            edges[code] = np.float32(EDGES[code]) * deviation
        for code in range(4):
            prefetch(at + 4 * BLOCK + BLOCK * code, BLOCK)
            low = edges[code - 1] if code else np.float32(-np.inf)
            high = edges[code] if code < 3 else np.float32(np.inf)
            total, count = zero, np.int32(0)
            for i in range(length):
                inside = np.int32((values[i] > low) & (values[i] <= high))
                total += float_of(np.uint32(bits_of(values[i]) & -inside))
                count = np.int32(count + inside)
            means[code] = (middle + total / max(1, int(count))) * largest
        for word in range(-(-length // WORD)):
            values_at = address(values) + 4 * WORD * word
            planes.encode_word(codes_at + 16 * word, values_at, address(edges), 2)
        if subtract:
            _put(at, length, codes_at, means_at, -one, True, address(values))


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
    codes_at, work_at = message_at + 16 * -(-size // BLOCK), address(scratch(BLOCK, np.float32))
    for start in range(first, stop, BLOCK):
        length, means_at = min(BLOCK, size - start), message_at + 16 * (start // BLOCK)
        _put(target_at + 4 * start, length, codes_at + start // 4, means_at, alpha, add, work_at)


tiles.register("codebook", encode, encode_tile, decode, decode_tile)
