"""A change since the anchor and an outer step, each in one pass over memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import dense
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import (
    PIECE,
    address,
    from_bfloat16,
    inline,
    kernel,
    pointer,
    prefetch,
    put,
    scratch,
    to_bfloat16,
)
from aggbench.kernels.layers import over_layers, read, suit, write


@Operation
def subtract(layers: list[Tensor], anchor: Tensor, change: Tensor) -> None:
    """change = anchor − layers, with the anchor rounded as they are. `change` may be the layers."""
    parts = dense.parts(anchor, layers), layers, dense.parts(change, layers)
    for start, now, part in zip(*parts, strict=True):
        torch.sub(start.to(now.dtype), now, out=part)


@inline
def _rounded(value: float) -> Any:
    return from_bfloat16(to_bfloat16(value))


@kernel("void(i8, i8, i8, i8, i8, i8, i8)")
def _subtract(
    table_at: int,
    count: int,
    width: int,
    first: int,
    anchor_at: int,
    change_at: int,
    change_width: int,
) -> None:
    layers = pointer(table_at, np.int64)
    buffer, change = scratch(PIECE, np.float32), scratch(PIECE, np.float32)
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], PIECE):
            at, length = (
                layers[2 * layer] + width * start,
                min(PIECE, layers[2 * layer + 1] - start),
            )
            to, anchor = (
                change_at + change_width * first,
                pointer(anchor_at + 4 * first, np.float32),
            )
            prefetch(to + 4 * change_width * PIECE, change_width * PIECE)
            weights = read(at, length, width, buffer)
            if width == 2:
                for i in range(length):
                    change[i] = _rounded(anchor[i]) - weights[i]
                for i in range(length if change_width == 4 else 0):
                    change[i] = _rounded(change[i])
            else:
                for i in range(length):
                    change[i] = anchor[i] - weights[i]
            put(to, length if change_width == 4 else 0, address(change), np.float32(1), False)
            write(to, length, change_width, change)
            first += length


def _suits(layers: list[Tensor], anchor: Tensor, change: Tensor) -> bool:
    return suit(layers, anchor) and change.dtype in (torch.float32, layers[0].dtype)


@subtract.fused(_suits)
def _subtract_fused(layers: list[Tensor], anchor: Tensor, change: Tensor) -> None:
    arguments = anchor.data_ptr(), change.data_ptr(), change.itemsize
    over_layers(layers, lambda *stretch: _subtract(*stretch, *arguments))


@Operation
def step(
    layers: list[Tensor],
    anchor: Tensor,
    velocity: Tensor | None,
    change: Tensor,
    factors: tuple[float, float, float, float],
) -> None:
    """With the factors (momentum, a, b, alpha), and flat tensors. `change` may be the layers.

    velocity = momentum · velocity + change
    anchor = anchor − a · change − b · velocity
    layers = alpha · layers + (1 − alpha) · anchor
    """
    momentum, of_change, of_velocity, alpha = factors
    change = change.to(anchor.dtype)
    anchor.sub_(change, alpha=of_change)
    if velocity is not None:
        anchor.sub_(velocity.mul_(momentum).add_(change), alpha=of_velocity)
    for layer, part in zip(layers, dense.parts(anchor, layers), strict=True):
        layer.copy_(part.lerp(layer.to(part.dtype), alpha) if alpha else part)


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8, f4, f4, f4, f4)", fastmath={"contract"})
def _step(
    table_at: int,
    count: int,
    width: int,
    offset: int,
    anchor_at: int,
    velocity_at: int,
    change_at: int,
    change_width: int,
    momentum: float,
    of_change: float,
    of_velocity: float,
    alpha: float,
) -> None:
    layers = pointer(table_at, np.int64)
    new, buffer = scratch(PIECE, np.float32), scratch(PIECE, np.float32)
    narrow = scratch(PIECE, np.float32)
    for layer in range(count):
        # In order: with three or four streams of memory already, to interleave is slower.
        for start in range(0, layers[2 * layer + 1], PIECE):
            size = min(PIECE, layers[2 * layer + 1] - start)
            at = layers[2 * layer] + width * start
            prefetch(at + 2 * width * PIECE, width * PIECE)
            weights = read(at, size if alpha else 0, width, buffer)
            anchor = pointer(anchor_at + offset + 4 * start, np.float32)
            source_at = change_at + change_width * (offset // 4 + start)
            change = read(source_at, size, change_width, narrow)
            if velocity_at:
                velocity = pointer(velocity_at + offset + 4 * start, np.float32)
                for i in range(size):
                    velocity[i] = moved = momentum * velocity[i] + change[i]
                    anchor[i] = new[i] = anchor[i] - of_change * change[i] - of_velocity * moved
            else:
                for i in range(size):
                    anchor[i] = new[i] = anchor[i] - of_change * change[i]
            if 0 < alpha < 1:
                for i in range(size):
                    weights[i] = new[i] + alpha * (weights[i] - new[i])
            elif alpha == 0:
                for i in range(size):
                    weights[i] = new[i]
            write(at, size, width, buffer)
        offset += 4 * layers[2 * layer + 1]


@step.fused(lambda layers, anchor, _, change, __: _suits(layers, anchor, change))
def _step_fused(
    layers: list[Tensor],
    anchor: Tensor,
    velocity: Tensor | None,
    change: Tensor,
    factors: tuple[float, float, float, float],
) -> None:
    addresses = anchor.data_ptr(), 0 if velocity is None else velocity.data_ptr(), change.data_ptr()
    arguments = *addresses, change.itemsize, *factors
    over_layers(layers, lambda table, n, w, i: _step(table, n, w, 4 * i, *arguments))
