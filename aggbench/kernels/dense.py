"""Sums between layers and a flat tensor that holds them end to end."""

import ctypes
from array import array

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation
from aggbench.kernels.flags import Flag, is_finite
from aggbench.kernels.jit import bits_of, inline, kernel, pointer, scratch

_BLOCK = 1024


def parts(flat: Tensor, layers: list[Tensor]) -> list[Tensor]:
    """Views of `flat` shaped like each of the layers."""
    pieces = flat.view(-1).split([layer.numel() for layer in layers])
    return [piece.view(layer.shape) for piece, layer in zip(pieces, layers, strict=True)]


def table(layers: list[Tensor]) -> "array[int]":
    """Each layer's address and length, for a kernel. Keep it alive during the call."""
    return array("q", [field for layer in layers for field in (layer.data_ptr(), layer.numel())])


@Operation
def clear(tensor: Tensor) -> Tensor:
    return tensor.zero_()


@clear.fused()
def _clear_fused(tensor: Tensor) -> Tensor:
    # The C library writes large blocks without reading them into the cache first.
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    return tensor


@Operation
def accumulate(target: Tensor, layers: list[Tensor], keep: float) -> Flag:
    """target = keep · target + layers, and whether that is finite. A `keep` of 0 overwrites."""
    if keep not in (0, 1):
        target.mul_(keep)
    (torch._foreach_add_ if keep else torch._foreach_copy_)(parts(target, layers), layers)
    return is_finite(target)


@inline
def _overflow_bit(value: float) -> np.uint32:
    """The top bit is set if the exponent is all ones."""
    return np.uint32((bits_of(value) & 0x7F800000) + 0x00800000)


@kernel("b1(i8, i8, i8, f4)")
def _accumulate(target_at: int, table_at: int, count: int, keep: float) -> bool:
    layers, flags = pointer(table_at, np.int64), np.uint32(0)
    for layer in range(count):
        source_at, size = layers[2 * layer], layers[2 * layer + 1]
        target, source = pointer(target_at, np.float32), pointer(source_at, np.float32)
        if keep != 0:
            for i in range(size):
                target[i] = value = keep * target[i] + source[i]
                flags = np.uint32(flags | _overflow_bit(value))
        elif source_at != target_at:
            for i in range(size):
                target[i] = value = source[i]
                flags = np.uint32(flags | _overflow_bit(value))
        else:
            for i in range(size):
                flags = np.uint32(flags | _overflow_bit(source[i]))
        target_at += 4 * size
    return bool(flags >> 31 == 0)


@accumulate.fused()
def _accumulate_fused(target: Tensor, layers: list[Tensor], keep: float) -> Flag:
    fields = table(layers)
    return bool(_accumulate(target.data_ptr(), fields.buffer_info()[0], len(layers), keep))


@Operation
def weighted_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    """layers = Σ weight · source, added up in float32 or wider. A source may be the layers."""
    total = sources[0].to(torch.promote_types(sources[0].dtype, torch.float32)) * weights[0]
    for source, weight in zip(sources[1:], weights[1:], strict=True):
        total.add_(source, alpha=weight)
    torch._foreach_copy_(layers, parts(total, layers))


@kernel("void(i8, i8, i8, i8, i8)")
def _weighted_sum(table_at: int, count: int, sources_at: int, weights_at: int, terms: int) -> None:
    layers, sources = pointer(table_at, np.int64), pointer(sources_at, np.int64)
    weights, total = pointer(weights_at, np.float32), scratch(_BLOCK, np.float32)
    offset = 0
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], _BLOCK):
            size = min(_BLOCK, layers[2 * layer + 1] - start)
            source, weight = pointer(sources[0] + offset, np.float32), weights[0]
            for i in range(size):
                total[i] = weight * source[i]
            for term in range(1, terms):
                source, weight = pointer(sources[term] + offset, np.float32), weights[term]
                for i in range(size):
                    total[i] += weight * source[i]
            target = pointer(layers[2 * layer] + 4 * start, np.float32)
            for i in range(size):
                target[i] = total[i]
            offset += 4 * size


@weighted_sum.fused()
def _weighted_sum_fused(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    arrays = table(layers), array("q", [s.data_ptr() for s in sources]), array("f", weights)
    table_at, sources_at, weights_at = (each.buffer_info()[0] for each in arrays)
    _weighted_sum(table_at, len(layers), sources_at, weights_at, len(sources))
