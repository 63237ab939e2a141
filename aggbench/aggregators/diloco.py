"""Local steps with an outer optimizer."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.localsgd import LocalSGDAggregation
from aggbench.errors import number_in
from aggbench.packing.layers import Layers


class DiLoCoAggregation(LocalSGDAggregation):
    """Local SGD whose mean change is the gradient of an outer SGD with Nesterov momentum.

        change = the ranks' mean of (anchor − weights)
        velocity = outer_momentum · velocity + change
        anchor = anchor − outer_lr · (change + outer_momentum · velocity),  weights = anchor

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that computes the mean change.
        outer_lr, outer_momentum: of the outer optimizer.

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
    """

    def __init__(
        self,
        period: int = 8,
        inner: Any = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(period, inner, use_cuda, group=group)
        self.outer_lr = number_in("outer_lr", outer_lr, "(0, inf)")
        self.outer_momentum = number_in("outer_momentum", outer_momentum, "[0, 1)")

    def _is_anchored(self) -> bool:
        return True

    def _outer_step(self, anchor: Tensor, change: Tensor, layers: Layers) -> None:
        velocity = self._kept("velocity", layers).mul_(self.outer_momentum).add_(change)
        anchor.sub_(change, alpha=self.outer_lr)
        anchor.sub_(velocity, alpha=self.outer_lr * self.outer_momentum)
