"""Rounding to 2, 4 or 8 bits, between plus and minus each block's largest magnitude.

With L = 2^(bits − 1) − 1 levels on each side of zero, a code c stands for (c − L) · scale / L.
A block of p bytes keeps element i in byte i % p, from bit (i // p) · bits: each run of p
elements is then one vector loop.
"""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, draws, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import callback, largest_magnitude, pointer, prefetch, scratch, splitmix

BLOCK, SMALLEST = blocks.QSGD_BLOCK, blocks.SMALLEST_SCALE


def _sections(size: int, bits: int) -> list[tuple[slice, slice, int]]:
    """The elements, bytes and bytes per block of the whole blocks, and of the last part."""
    whole, rest = size // BLOCK * BLOCK, blocks.count(size % BLOCK * bits, 8)
    cut = whole * bits // 8
    both = [
        (slice(0, whole), slice(0, cut), BLOCK * bits // 8),
        (slice(whole, size), slice(cut, cut + rest), rest),
    ]
    return [section for section in both if section[0].stop > section[0].start]


def counter_of(seed: int, part: Part) -> int:
    """Plus a block's place, it is what that block's draws are hashed from. It never wraps."""
    return 2**61 + seed % 2**61 + part.origin


def _noise(count: int, counter: int, device: torch.device) -> Tensor:
    """The kernels' draws for so many blocks."""
    drawn = draws.splitmix_of(counter + BLOCK * torch.arange(count, device=device))[:, None]
    angles = torch.arange(BLOCK, dtype=torch.int32, device=device) * (drawn >> 32).int()
    return (angles.add_(drawn.int()) >> 8 & 0xFFFFFF) * 2.0**-24


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)[:, None]


@Operation
def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    """Fill the message, rounding at random or, with no seed, to nearest.

    With `subtract`, leave in `data` what the message does not carry.
    """
    scales, packed = blocks.fields(part, BLOCK, bits)
    levels, rows = 2 ** (bits - 1) - 1, blocks.rows(data.to(blocks.wide(data)), BLOCK)
    scales.copy_(rows.abs().amax(1))
    scales.masked_fill_(scales < SMALLEST, 0)
    steps = rows * torch.where(scales > 0, torch.full_like(scales, levels) / scales, 0)[:, None]
    if seed is None:
        steps += levels + 0.5
    else:
        steps += levels + _noise(len(rows), counter_of(seed, part), data.device)
    codes = steps.clamp_(0, 2 * levels).to(torch.uint8).view(-1)
    for elements, code_bytes, width in _sections(len(data), bits):
        planes = blocks.rows(codes[elements], width * 8 // bits).view(-1, 8 // bits, width)
        packed[code_bytes] = (planes << _shifts(bits, data)).sum(1, dtype=torch.uint8).view(-1)
    if subtract:
        decode.reference(data, part, bits, -1.0, True)


@Operation
def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    scales, packed = blocks.fields(part, BLOCK, bits)
    levels = 2 ** (bits - 1) - 1
    for elements, code_bytes, width in _sections(len(target), bits):
        planes = packed[code_bytes].view(-1, 1, width) >> _shifts(bits, target) & 2**bits - 1
        steps = (
            scales[elements.start // BLOCK :][: len(planes)].to(blocks.wide(target))
            / levels
            * alpha
        )
        values = (planes.flatten(1).to(blocks.wide(target)) - levels) * steps[:, None]
        section = target[elements]
        (section.add_ if add else section.copy_)(values.view(-1)[: len(section)])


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
    scales, packed_at = pointer(message_at, np.float32), message_at + 4 * -(-size // BLOCK)
    levels, codes = np.float32((1 << (bits - 1)) - 1), scratch(BLOCK, np.int32)
    top, middle = np.int32(2 * levels), levels + np.float32(0.5)
    places = scratch(BLOCK, np.uint32)  # A loop's own index would make the vectors 64 bits wide.
    for i in range(BLOCK):
        places[i] = i
    for start in range(first, stop, BLOCK):
        data, length = pointer(data_at + 4 * start, np.float32), min(BLOCK, size - start)
        scale = largest_magnitude(data_at + 4 * start, length)
        scales[start // BLOCK] = scale = np.float32(0) if scale < SMALLEST else scale
        inverse = levels / scale if scale > 0 else np.float32(0)
        prefetch(data_at + 4 * (start + 2 * BLOCK), 4 * BLOCK)
        if seed < 0:
            for i in range(length):
                codes[i] = min(np.int32(data[i] * inverse + middle), top)
        else:
            # Equal steps round a circle, from a random start and of a random length. Each draw
            # is uniform and any two are independent, which is all that mean and variance need.
            drawn = splitmix(2**61 + seed % 2**61 + origin + start)
            phase, stride = np.uint32(drawn), np.uint32(drawn >> np.uint64(32))
            for i in range(length):
                angle = np.uint32(phase + np.uint32(places[i] * stride))
                noise = np.float32(np.int32(angle >> 8)) * np.float32(2**-24)
                codes[i] = min(np.int32(data[i] * inverse + (levels + noise)), top)
        if subtract:
            step = scale / levels
            for i in range(length):
                data[i] -= (np.float32(codes[i]) - levels) * step
        width, packed = -(-length * bits // 8), pointer(packed_at + start * bits // 8, np.uint8)
        for plane in range(1, 8 // bits):
            shift, offset = np.int32(plane * bits), plane * width
            for i in range(min(width, length - offset)):
                codes[i] |= np.int32(codes[offset + i] << shift)
        for i in range(width):
            packed[i] = codes[i]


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
    scales, packed_at = pointer(message_at, np.float32), message_at + 4 * -(-size // BLOCK)
    levels, mask = np.float32((1 << (bits - 1)) - 1), np.uint8((1 << bits) - 1)
    for start in range(first, stop, BLOCK):
        length, step = min(BLOCK, size - start), scales[start // BLOCK] / levels * alpha
        width, packed = -(-length * bits // 8), pointer(packed_at + start * bits // 8, np.uint8)
        for plane in range(8 // bits):
            target = pointer(target_at + 4 * (start + plane * width), np.float32)
            prefetch(target_at + 4 * (start + plane * width + 2 * BLOCK), 4 * width)
            # The code stays shifted within its byte, and a power of two scales it back.
            field, unit = np.uint8(mask << plane * bits), np.float32(1 / (1 << plane * bits))
            run = min(width, length - plane * width)
            if add:
                for i in range(run):
                    target[i] += (np.float32(np.uint8(packed[i] & field)) * unit - levels) * step
            else:
                for i in range(run):
                    target[i] = (np.float32(np.uint8(packed[i] & field)) * unit - levels) * step


tiles.register("qsgd", encode, encode_tile, decode, decode_tile)
