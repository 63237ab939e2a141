"""Sums between layers and a flat tensor that holds them end to end."""

import ctypes
from array import array
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.kernels import threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.flags import Flag, is_finite
from aggbench.kernels.jit import (
    PIECE,
    interleaved,
    kernel,
    overflow_bit,
    pieces,
    pointer,
    prefetch,
    scratch,
)

T = TypeVar("T")

_BLOCK = 1024


def parts(flat: Tensor, layers: list[Tensor]) -> list[Tensor]:
    """Views of `flat` shaped like each of the layers."""
    pieces = flat.view(-1).split([layer.numel() for layer in layers])
    return [piece.view(layer.shape) for piece, layer in zip(pieces, layers, strict=True)]


def over_layers(layers: list[Tensor], work: Callable[[int, int, int], T]) -> list[T]:
    """`work(table_at, count, start)` in each thread, on its stretch of float32 layers.

    The table has an address and a length for each of `count` pieces, which begin at the element
    `start` of all the layers.
    """
    whole = array("q", [field for layer in layers for field in (layer.data_ptr(), layer.numel())])
    size = sum(whole[1::2])

    def stretch(start: int, stop: int) -> T:
        table = whole if stop - start == size else _clipped(whole, start, stop)
        return work(table.buffer_info()[0], len(table) // 2, start)

    return threads.spread(stretch, size, 64)


def _clipped(table: "array[int]", start: int, stop: int) -> "array[int]":
    clipped, offset = array("q"), 0
    for address, length in zip(table[::2], table[1::2], strict=True):
        first, last = max(0, start - offset), min(length, stop - offset)
        if first < last:
            clipped.extend((address + 4 * first, last - first))
        offset += length
    return clipped


@Operation
def clear(tensor: Tensor) -> Tensor:
    return tensor.zero_()


@clear.fused()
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


@kernel("b1(i8, i8, i8, f4)")
def _accumulate(target_at: int, table_at: int, count: int, keep: float) -> bool:
    layers, flags = pointer(table_at, np.int64), np.uint32(0)
    for layer in range(count):
        source_at, size = layers[2 * layer], layers[2 * layer + 1]
        for turn in range(pieces(size)):
            start, length = interleaved(turn, size)
            target = pointer(target_at + 4 * start, np.float32)
            source = pointer(source_at + 4 * start, np.float32)
            if keep != 0:
                for i in range(length):
                    target[i] = value = keep * target[i] + source[i]
                    flags = np.uint32(flags | overflow_bit(value))
            elif source_at != target_at:
                prefetch(target_at + 4 * (start + 2 * PIECE), 4 * PIECE)
                for i in range(length):
                    target[i] = value = source[i]
                    flags = np.uint32(flags | overflow_bit(value))
            else:
                for i in range(length):
                    flags = np.uint32(flags | overflow_bit(source[i]))
        target_at += 4 * size
    return bool(flags >> 31 == 0)


@accumulate.fused()
def _accumulate_fused(target: Tensor, layers: list[Tensor], keep: float) -> Flag:
    at = target.data_ptr()
    return all(over_layers(layers, lambda table, n, i: _accumulate(at + 4 * i, table, n, keep)))


@Operation
def weighted_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    """layers = Σ weight · source, added up in float32 or wider. A source may be the layers."""
    total = sources[0].to(torch.promote_types(sources[0].dtype, torch.float32)) * weights[0]
    for source, weight in zip(sources[1:], weights[1:], strict=True):
        total.add_(source, alpha=weight)
    torch_private.foreach_copy_(layers, parts(total, layers))


@kernel("void(i8, i8, i8, i8, i8, i8)")
def _weighted_sum(
    table_at: int, count: int, offset: int, sources_at: int, weights_at: int, terms: int
) -> None:
    layers, sources = pointer(table_at, np.int64), pointer(sources_at, np.int64)
    weights, total = pointer(weights_at, np.float32), scratch(_BLOCK, np.float32)
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], _BLOCK):
            size = min(_BLOCK, layers[2 * layer + 1] - start)
            target_at = layers[2 * layer] + 4 * start
            target, weight = pointer(target_at, np.float32), weights[0]
            if terms == 2 and sources[0] + offset == target_at:
                other, share = pointer(sources[1] + offset, np.float32), weights[1]
                for i in range(size):
                    target[i] = weight * target[i] + share * other[i]
            else:
                source = pointer(sources[0] + offset, np.float32)
                for i in range(size):
                    total[i] = weight * source[i]
                for term in range(1, terms):
                    source, weight = pointer(sources[term] + offset, np.float32), weights[term]
                    for i in range(size):
                        total[i] += weight * source[i]
                for i in range(size):
                    target[i] = total[i]
            offset += 4 * size


@weighted_sum.fused()
def _weighted_sum_fused(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    addresses, factors = array("q", [s.data_ptr() for s in sources]), array("f", weights)
    terms = addresses.buffer_info()[0], factors.buffer_info()[0], len(sources)
    over_layers(layers, lambda table, n, start: _weighted_sum(table, n, 4 * start, *terms))
