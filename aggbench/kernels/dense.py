"""Sums between layers and a flat tensor that holds them end to end."""

import ctypes
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.kernels import threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.flags import Flag, is_finite
from aggbench.kernels.jit import (
    PIECE,
    inline,
    interleaved,
    kernel,
    overflow_bit,
    pieces,
    pointer,
    prefetch,
    scratch,
)
from aggbench.kernels.layers import DTYPES, over_layers, read, suit, write


def parts(flat: Tensor, layers: list[Tensor]) -> list[Tensor]:
    """Views of `flat` shaped like each of the layers."""
    pieces = flat.view(-1).split([layer.numel() for layer in layers])
    return [piece.view(layer.shape) for piece, layer in zip(pieces, layers, strict=True)]


@Operation
def clear(tensor: Tensor) -> Tensor:
    return tensor.zero_()


@clear.fused(lambda tensor: tensor.dtype in DTYPES)
def _clear_fused(tensor: Tensor) -> Tensor:
    # The C library writes large blocks without reading them into the cache first.
    at, width = tensor.data_ptr(), tensor.itemsize
    threads.spread(lambda a, b: ctypes.memset(at + a * width, 0, (b - a) * width), tensor.numel())
    return tensor


@Operation
def accumulate(target: Tensor, layers: list[Tensor], keep: float) -> Flag:
    """target = keep · target + layers, and whether that is finite. A `keep` of 0 overwrites."""
    if keep not in (0, 1):
        target.mul_(keep)
    (torch_private.foreach_add_ if keep else torch_private.foreach_copy_)(
        parts(target, layers), layers
    )
    return is_finite(target)


@inline
def accumulate_piece(
    target_at: int, source_at: int, length: int, width: int, keep: float, buffer: Any
) -> np.uint32:
    """`accumulate` for what fits the buffer. The result's top bit is set if that is not finite."""
    target, flags = pointer(target_at, np.float32), np.uint32(0)
    source = read(source_at, length, width, buffer)
    if keep != 0:
        for i in range(length):
            target[i] = value = keep * target[i] + source[i]
            flags = np.uint32(flags | overflow_bit(value))
    elif source_at != target_at:
        for i in range(length):
            target[i] = value = source[i]
            flags = np.uint32(flags | overflow_bit(value))
    else:
        for i in range(length):
            flags = np.uint32(flags | overflow_bit(source[i]))
    return flags


@kernel("b1(i8, i8, i8, i8, f4)")
def _accumulate(table_at: int, count: int, width: int, target_at: int, keep: float) -> bool:
    layers, flags, buffer = pointer(table_at, np.int64), np.uint32(0), scratch(PIECE, np.float32)
    for layer in range(count):
        source_at, size = layers[2 * layer], layers[2 * layer + 1]
        for turn in range(pieces(size)):
            start, length = interleaved(turn, size)
            prefetch(target_at + 4 * (start + 2 * PIECE), 4 * PIECE)
            to, at = target_at + 4 * start, source_at + width * start
            flags = np.uint32(flags | accumulate_piece(to, at, length, width, keep, buffer))
        target_at += 4 * size
    return bool(flags >> 31 == 0)


@accumulate.fused(lambda target, layers, _: suit(layers, target))
def _accumulate_fused(target: Tensor, layers: list[Tensor], keep: float) -> Flag:
    at = target.data_ptr()
    return all(over_layers(layers, lambda t, n, w, i: _accumulate(t, n, w, at + 4 * i, keep)))


@Operation
def weighted_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    """layers = Σ weight · source, added up in float32 or wider. A source may be the layers."""
    total = sources[0].to(torch.promote_types(sources[0].dtype, torch.float32)) * weights[0]
    for source, weight in zip(sources[1:], weights[1:], strict=True):
        total.add_(source, alpha=weight)
    torch_private.foreach_copy_(layers, parts(total, layers))


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8)")
def _weighted_sum(
    table_at: int,
    count: int,
    width: int,
    first: int,
    sources_at: int,
    source_width: int,
    weights_at: int,
    terms: int,
) -> None:
    layers, sources = pointer(table_at, np.int64), pointer(sources_at, np.int64)
    weights = pointer(weights_at, np.float32)
    total, buffer = scratch(PIECE, np.float32), scratch(PIECE, np.float32)
    for layer in range(count):
        for turn in range(pieces(layers[2 * layer + 1])):
            start, length = interleaved(turn, layers[2 * layer + 1])
            for term in range(terms):
                at, weight = sources[term] + source_width * (first + start), weights[term]
                source = read(at, length, source_width, buffer)
                if term:
                    for i in range(length):
                        total[i] += weight * source[i]
                else:
                    for i in range(length):
                        total[i] = weight * source[i]
            at = layers[2 * layer] + width * start
            target = pointer(at, np.float32)
            for i in range(length if width == 4 else 0):
                target[i] = total[i]
            write(at, length, width, total)
        first += layers[2 * layer + 1]


def _suits_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> bool:
    return suit(layers) and {source.dtype for source in sources} in [{each} for each in DTYPES]


@weighted_sum.fused(_suits_sum)
def _weighted_sum_fused(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    addresses, factors = array("q", [s.data_ptr() for s in sources]), array("f", weights)
    terms = addresses.buffer_info()[0], sources[0].itemsize, factors.buffer_info()[0], len(sources)
    over_layers(layers, lambda *stretch: _weighted_sum(*stretch, *terms))


accumulate.on_gpu("dense", lambda target, layers, _: suit(layers, target))
weighted_sum.on_gpu("dense", lambda *given: _suits_sum(*given) and given[1][0].numel() > 0)
