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
    copy_bytes,
    from_bfloat16,
    inline,
    interleaved,
    kernel,
    pieces,
    pointer,
    prefetch,
    scratch,
    to_bfloat16,
)
from aggbench.kernels.layers import over_layers, read, suit, write


@Operation
def subtract(layers: list[Tensor], anchor: Tensor, change: Tensor | None) -> None:
    """change = anchor − layers, with the anchor rounded as they are. None stands for the layers."""
    changes = layers if change is None else dense.parts(change, layers)
    parts = dense.parts(anchor, layers), layers, changes
    for start, now, part in zip(*parts, strict=True):
        torch.sub(start.to(now.dtype), now, out=part)


@inline
def _rounded(value: float) -> Any:
    return from_bfloat16(to_bfloat16(value))


@kernel("void(i8, i8, i8, i8, i8, i8)")
def _subtract(
    table_at: int, count: int, width: int, first: int, anchor_at: int, change_at: int
) -> None:
    layers, buffer = pointer(table_at, np.int64), scratch(PIECE, np.float32)
    for layer in range(count):
        weights_at, size = layers[2 * layer], layers[2 * layer + 1]
        for turn in range(pieces(size)):
            start, length = interleaved(turn, size)
            at, offset = weights_at + width * start, 4 * (first + start)
            prefetch(at + 2 * width * PIECE, width * PIECE)
            prefetch(anchor_at + offset + 8 * PIECE, 4 * PIECE)
            weights, anchor = (
                read(at, length, width, buffer),
                pointer(anchor_at + offset, np.float32),
            )
            change = pointer(change_at + offset, np.float32) if change_at else weights
            if width == 2:
                for i in range(length):
                    weights[i] = _rounded(_rounded(anchor[i]) - weights[i])
                copy_bytes(address(change), address(weights), 4 * max(0, length) * (change_at > 0))
            elif address(weights) == address(change):
                for i in range(length):
                    change[i] = anchor[i] - change[i]
            else:
                for i in range(length):
                    change[i] = anchor[i] - weights[i]
            write(at, 0 if change_at else length, width, buffer)
        first += size


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


@subtract.fused(suit)
def _subtract_fused(layers: list[Tensor], anchor: Tensor, change: Tensor | None) -> None:
    over_layers(layers, lambda *stretch: _subtract(*stretch, *_addresses(anchor, change)))


@Operation
def step(
    layers: list[Tensor],
    anchor: Tensor,
    velocity: Tensor | None,
    change: Tensor | None,
    factors: tuple[float, float, float, float],
) -> None:
    """With the factors (momentum, a, b, alpha), and flat tensors. No `change` means the layers.

    velocity = momentum · velocity + change
    anchor = anchor − a · change − b · velocity
    layers = alpha · layers + (1 − alpha) · anchor
    """
    momentum, of_change, of_velocity, alpha = factors
    if change is None:
        dense.accumulate(change := torch.empty_like(anchor), layers, 0.0)
    anchor.sub_(change, alpha=of_change)
    if velocity is not None:
        anchor.sub_(velocity.mul_(momentum).add_(change), alpha=of_velocity)
    for layer, part in zip(layers, dense.parts(anchor, layers), strict=True):
        layer.copy_(part.lerp(layer.to(part.dtype), alpha) if alpha else part)


@kernel("void(i8, i8, i8, i8, i8, i8, i8, f4, f4, f4, f4)", fastmath={"contract"})
def _step(
    table_at: int,
    count: int,
    width: int,
    offset: int,
    anchor_at: int,
    velocity_at: int,
    change_at: int,
    momentum: float,
    of_change: float,
    of_velocity: float,
    alpha: float,
) -> None:
    layers = pointer(table_at, np.int64)
    new, buffer = scratch(PIECE, np.float32), scratch(PIECE, np.float32)
    for layer in range(count):
        # In order: with three or four streams of memory already, to interleave is slower.
        for start in range(0, layers[2 * layer + 1], PIECE):
            size = min(PIECE, layers[2 * layer + 1] - start)
            at = layers[2 * layer] + width * start
            prefetch(at + 2 * width * PIECE, width * PIECE)
            weights = read(at, size if alpha or not change_at else 0, width, buffer)
            anchor = pointer(anchor_at + offset + 4 * start, np.float32)
            change = pointer(change_at + offset + 4 * start, np.float32) if change_at else weights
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


@step.fused(lambda layers, *others: suit(layers, *others[:3]))
def _step_fused(
    layers: list[Tensor],
    anchor: Tensor,
    velocity: Tensor | None,
    change: Tensor | None,
    factors: tuple[float, float, float, float],
) -> None:
    addresses = _addresses(anchor, velocity, change)
    over_layers(layers, lambda table, n, w, i: _step(table, n, w, 4 * i, *addresses, *factors))
