"""Conversions between layers and a flat tensor of 16-bit floats."""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import dense, jit
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import PIECE, interleaved, kernel, pieces, pointer, prefetch, scratch
from aggbench.kernels.layers import over_layers, read, suit, write

_NARROW, _WIDEN, _ADD = range(3)


def _suits(half: Tensor, layers: list[Tensor] | None = None, *_: object) -> bool:
    return jit.has_float16() and (layers is None or suit(layers))


@Operation
def narrow(half: Tensor, layers: list[Tensor], scale: float) -> None:
    """half = scale · layers, rounded to nearest."""
    for part, layer in zip(dense.parts(half, layers), layers, strict=True):
        wide = torch.promote_types(layer.dtype, torch.float32)
        part.copy_(layer if scale == 1 else layer.to(wide) * scale)


@Operation
def widen(half: Tensor, layers: list[Tensor], scale: float, add: bool) -> None:
    """Write or `add` scale · half to the layers."""
    wide = torch.promote_types(layers[0].dtype, torch.float32)
    for part, layer in zip(dense.parts(half, layers), layers, strict=True):
        layer.add_(part.to(wide), alpha=scale) if add else layer.copy_(part.to(wide) * scale)


@kernel("void(i8, i8, i8, i8, f4, b1, i8)")
def _convert(
    table_at: int, count: int, width: int, half_at: int, scale: float, brain: bool, way: int
) -> None:
    layers, buffer = pointer(table_at, np.int64), scratch(PIECE, np.float32)
    for layer in range(count):
        for turn in range(pieces(layers[2 * layer + 1])):
            start, size = interleaved(turn, layers[2 * layer + 1])
            at, half = layers[2 * layer] + width * start, pointer(half_at + 2 * start, np.uint16)
            prefetch(at + 2 * width * PIECE, width * PIECE)
            prefetch(half_at + 2 * start + 4 * PIECE, 2 * PIECE)
            full = read(at, 0 if way == _WIDEN else size, width, buffer)
            if way == _NARROW and brain:
                for i in range(size):
                    half[i] = jit.to_bfloat16(full[i] * scale)
            elif way == _NARROW:
                for i in range(size):
                    half[i] = jit.to_float16(full[i] * scale)
            elif way == _ADD and brain:
                for i in range(size):
                    full[i] += jit.from_bfloat16(half[i]) * scale
            elif way == _ADD:
                for i in range(size):
                    full[i] += jit.from_float16(half[i]) * scale
            elif brain:
                for i in range(size):
                    full[i] = jit.from_bfloat16(half[i]) * scale
            else:
                for i in range(size):
                    full[i] = jit.from_float16(half[i]) * scale
            write(at, 0 if way == _NARROW else size, width, buffer)
        half_at += 2 * layers[2 * layer + 1]


def _run(half: Tensor, layers: list[Tensor], scale: float, way: int) -> None:
    at, how = half.data_ptr(), (scale, half.dtype == torch.bfloat16, way)
    over_layers(layers, lambda table, n, width, i: _convert(table, n, width, at + 2 * i, *how))


@narrow.fused(_suits)
def _narrow_fused(half: Tensor, layers: list[Tensor], scale: float) -> None:
    _run(half, layers, scale, _NARROW)


@widen.fused(_suits)
def _widen_fused(half: Tensor, layers: list[Tensor], scale: float, add: bool) -> None:
    _run(half, layers, scale, _ADD if add else _WIDEN)
