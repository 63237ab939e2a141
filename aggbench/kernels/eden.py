"""EDEN: rotate each block at random, and round to the best centroids for a normal law.

A message has the seed in int32, a float32 scale for each block, and the codes as `planes`.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, hadamard, planes, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.hadamard import BLOCK, SEEDS
from aggbench.kernels.jit import (
    address,
    callback,
    inline,
    largest_magnitude,
    pointer,
    prefetch,
    put,
    scratch,
)
from aggbench.kernels.planes import WORD

#: By the number of bits, the positive half of the Lloyd-Max centroids of a standard normal law.
CENTROIDS = {
    1: (0.797885,),
    2: (0.452780, 1.510418),
    3: (0.245094, 0.756005, 1.343909, 2.151946),
    4: (0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.732590),
}
_SMALLEST = blocks.SMALLEST_SCALE
# The seed, and scales for six short blocks, so that a longer tensor's message is never shorter.
_EXTRA_WORDS = 7


def _levels(bits: int) -> np.ndarray:
    """The rising centroids, and after them the edges between them."""
    centroids = np.array([*(-c for c in reversed(CENTROIDS[bits])), *CENTROIDS[bits]])
    return np.concatenate([centroids, (centroids[1:] + centroids[:-1]) / 2]).astype(np.float32)


_TABLES = np.stack([np.resize(_levels(bits), 32) for bits in CENTROIDS])


@cache
def table(bits: int, device: torch.device) -> Tensor:
    return torch.tensor(_levels(bits), device=device)


@inline
def _copy_table(buffer: Any, bits: int) -> Any:
    for i in range(32):
        buffer[i] = _TABLES[bits - 1, i]
    return address(buffer)


def _header_bytes(size: int) -> int:
    return 4 * (size // BLOCK + _EXTRA_WORDS)


def message_bytes(size: int, bits: int) -> int:
    return _header_bytes(size) + planes.code_bytes(size, bits)


def fields(part: Part, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    seed, scales, codes = part.message.tensor_split([4, _header_bytes(part.size)])
    return (
        seed.view(torch.int32),
        scales.view(torch.float32),
        codes[: planes.code_bytes(part.size, bits)],
    )


def _blocks(values: Tensor) -> list[Tensor]:
    return [values[each].view(-1, length) for each, length in hadamard.sections(len(values))]


@Operation
def encode(data: Tensor, part: Part, bits: int, seed: int | None, subtract: bool) -> None:
    """Fill the message. With no seed the scales make the error least, and otherwise unbiased.

    With `subtract`, leave in `data` what the message does not carry.
    """
    sent_seed, scales, packed = fields(part, bits)
    centroids, edges = table(bits, data.device).double().split(2**bits)
    values = blocks.rows(data, WORD).view(-1).to(torch.float64, copy=True)
    for rows in _blocks(values):
        rows *= rows.abs().amax(1, keepdim=True) >= _SMALLEST
    sent_seed.fill_((seed or 0) % SEEDS)
    values = hadamard.rotated(values, sent_seed, False, part.origin)
    codes, found = [], []
    for rows in _blocks(values):
        energy = rows.square().mean(1)
        codes.append(torch.bucketize(rows / energy.sqrt()[:, None], edges))
        along = ((rounded := centroids[codes[-1]]) * rows).mean(1)
        found.append(along / rounded.square().mean(1) if seed is None else energy / along)
    scales[: sum(map(len, found))] = torch.cat(found).nan_to_num(0)
    packed.copy_(planes.pack(torch.cat([each.view(-1) for each in codes]).to(torch.uint8), bits))
    if subtract:
        decode.reference(data, part, bits, -1.0, True)


@Operation
def decode(target: Tensor, part: Part, bits: int, alpha: float, add: bool) -> None:
    """Write or `add` alpha times what the message carries."""
    seed, scales, packed = fields(part, bits)
    values = table(bits, target.device).double()[planes.unpack(packed, bits).long()]
    parts = _blocks(values)
    counts = [*map(len, parts)]
    for rows, scale in zip(parts, scales[: sum(counts)].split(counts), strict=True):
        rows *= scale.double()[:, None] * alpha
    values = hadamard.rotated(values, seed, True, part.origin)
    values = values[: len(target)].to(blocks.wide(target))
    target.add_(values) if add else target.copy_(values)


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
    unbiased, seed = seed >= 0, max(0, seed) % SEEDS
    pointer(message_at, np.int32)[0], scales = seed, pointer(message_at + 4, np.float32)
    packed_at, start, stop = (
        message_at + 4 * (size // BLOCK + _EXTRA_WORDS),
        first,
        -(-stop // WORD) * WORD,
    )
    table_at = _copy_table(scratch(32, np.float32), bits)
    values, rounded = scratch(BLOCK, np.float32), scratch(BLOCK, np.float32)
    block, zero = start // BLOCK, np.float32(0)
    while start < stop:
        length = hadamard.block_length(stop - start)
        counter = seed * SEEDS + (origin + start) // WORD * 2
        at, count = data_at + 4 * start, min(length, size - start)
        largest, energy = largest_magnitude(at, count), zero
        inverse = zero if largest < _SMALLEST else np.float32(1) / largest
        put(address(values), count, at, inverse, False)
        for i in range(count, length):
            values[i] = 0
        for i in range(length):
            energy += values[i] * values[i]
        root = np.sqrt(energy / np.float32(length))
        factor = np.float32(1 / root) if root else zero
        hadamard.forward(address(values), address(values), length, counter, factor)
        for word in range(length // WORD):
            offset, codes_at = 4 * WORD * word, packed_at + (start // WORD + word) * 8 * bits
            prefetch(at + 4 * length + offset, 4 * WORD)
            planes.encode_word(codes_at, address(values) + offset, table_at + (4 << bits), bits)
            planes.decode_word(address(rounded) + offset, codes_at, table_at, bits)
        along, squares = zero, zero
        for i in range(length):
            along += rounded[i] * values[i]
            squares += rounded[i] * rounded[i]
        share = (length / along if unbiased else along / squares) if root else 0
        scales[block] = np.float64(largest) * root * share
        if subtract:
            hadamard.backward(address(rounded), length, counter, at)
            put(at, count, address(rounded), -scales[block], True)
        start, block = start + length, block + 1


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
    seed, scales = pointer(message_at, np.int32)[0], pointer(message_at + 4, np.float32)
    packed_at, start, stop = (
        message_at + 4 * (size // BLOCK + _EXTRA_WORDS),
        first,
        -(-stop // WORD) * WORD,
    )
    table_at = _copy_table(scratch(32, np.float32), bits)
    values_at, block = address(scratch(BLOCK, np.float32)), start // BLOCK
    while start < stop:
        length, at = hadamard.block_length(stop - start), target_at + 4 * start
        for word in range(length // WORD):
            codes_at = packed_at + (start // WORD + word) * 8 * bits
            planes.decode_word(values_at + 4 * WORD * word, codes_at, table_at, bits)
        hadamard.backward(values_at, length, seed * SEEDS + (origin + start) // WORD * 2, at)
        put(at, min(length, size - start), values_at, alpha * scales[block], add)
        start, block = start + length, block + 1


tiles.register("eden", encode, encode_tile, decode, decode_tile)
