"""The outer step of a strategy with local steps, in one pass over memory."""

import numpy as np
from torch import Tensor

from aggbench.kernels import dense
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import kernel, pointer, scratch

_BLOCK = 512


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


@kernel("void(i8, i8, i8, i8, i8, i8, f4, f4, f4, f4)", fastmath={"contract"})
def _step(
    table_at: int,
    count: int,
    offset: int,
    anchor_at: int,
    velocity_at: int,
    change_at: int,
    momentum: float,
    of_change: float,
    of_velocity: float,
    alpha: float,
) -> None:
    layers, new = pointer(table_at, np.int64), scratch(_BLOCK, np.float32)
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], _BLOCK):
            size = min(_BLOCK, layers[2 * layer + 1] - start)
            weights = pointer(layers[2 * layer] + 4 * start, np.float32)
            anchor = pointer(anchor_at + offset, np.float32)
            change = pointer(change_at + offset, np.float32)
            if velocity_at:
                velocity = pointer(velocity_at + offset, np.float32)
                for i in range(size):
                    velocity[i] = moved = momentum * velocity[i] + change[i]
                    anchor[i] = new[i] = anchor[i] - of_change * change[i] - of_velocity * moved
            else:
                for i in range(size):
                    anchor[i] = new[i] = anchor[i] - of_change * change[i]
            if alpha:
                for i in range(size):
                    weights[i] = new[i] + alpha * (weights[i] - new[i])
            else:
                for i in range(size):
                    weights[i] = new[i]
            offset += 4 * size


@step.fused()
def _step_fused(
    layers: list[Tensor],
    anchor: Tensor,
    velocity: Tensor | None,
    change: Tensor,
    factors: tuple[float, float, float, float],
) -> None:
    addresses = anchor.data_ptr(), 0 if velocity is None else velocity.data_ptr(), change.data_ptr()
    dense.over_layers(layers, lambda table, n, i: _step(table, n, 4 * i, *addresses, *factors))
