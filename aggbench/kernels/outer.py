"""A change since the anchor and an outer step, each in one pass over memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import dense
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import (
    PIECE,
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
def subtract(change: Tensor, anchor: Tensor, layers: list[Tensor]) -> None:
    """change = anchor − layers, with the anchor rounded as they are. `change` may be the layers."""
    parts = dense.parts(anchor, layers), layers, dense.parts(change, layers)
    for start, now, part in zip(*parts, strict=True):
        torch.sub(start.to(now.dtype), now, out=part)


@inline
def _rounded(value: float) -> Any:
    return from_bfloat16(to_bfloat16(value))


@kernel("void(i8, i8, i8, i8, i8)")
def _subtract(table_at: int, count: int, width: int, change_at: int, anchor_at: int) -> None:
    layers, buffer = pointer(table_at, np.int64), scratch(PIECE, np.float32)
    for layer in range(count):
        weights_at, size = layers[2 * layer], layers[2 * layer + 1]
        for turn in range(pieces(size)):
            start, length = interleaved(turn, size)
            change = pointer(change_at + 4 * start, np.float32)
            anchor = pointer(anchor_at + 4 * start, np.float32)
            prefetch(change_at + 4 * (start + 2 * PIECE), 4 * PIECE)
            weights = read(weights_at + width * start, length, width, buffer)
            if width == 2:
                for i in range(length):
                    change[i] = _rounded(_rounded(anchor[i]) - weights[i])
            elif weights_at == change_at:
                for i in range(length):
                    change[i] = anchor[i] - change[i]
            else:
                for i in range(length):
                    change[i] = anchor[i] - weights[i]
        change_at, anchor_at = change_at + 4 * size, anchor_at + 4 * size


@subtract.fused(lambda change, anchor, layers: suit(layers, change, anchor))
def _subtract_fused(change: Tensor, anchor: Tensor, layers: list[Tensor]) -> None:
    to, at = change.data_ptr(), anchor.data_ptr()
    over_layers(layers, lambda table, n, w, i: _subtract(table, n, w, to + 4 * i, at + 4 * i))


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
        for turn in range(pieces(layers[2 * layer + 1])):
            start, size = interleaved(turn, layers[2 * layer + 1])
            at = layers[2 * layer] + width * start
            prefetch(at + 2 * width * PIECE, width * PIECE)
            weights = read(at, size if alpha else 0, width, buffer)
            anchor = pointer(anchor_at + offset + 4 * start, np.float32)
            change = pointer(change_at + offset + 4 * start, np.float32)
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
    change: Tensor,
    factors: tuple[float, float, float, float],
) -> None:
    addresses = anchor.data_ptr(), 0 if velocity is None else velocity.data_ptr(), change.data_ptr()
    over_layers(layers, lambda table, n, w, i: _step(table, n, w, 4 * i, *addresses, *factors))
