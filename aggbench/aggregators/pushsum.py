"""Averaging on directed graphs."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aggbench.aggregators.neighbors import NeighborAggregation, mix
from aggbench.errors import whole_number
from aggbench.kernels import dense, flags
from aggbench.kernels.dispatch import is_accelerator
from aggbench.packing.layers import Layers


class PushSumAggregation(NeighborAggregation):
    """Ranks push shares of a value x and of a weight w, whose ratio z tends to the mean.

        x = x + (z − last z)       the local update, added as it is
        x = W x,  w = W w
        z = x / w                  the model's weights

    Rebuilding x as w · z would scale each rank's update by its w, and bias training. The state
    is x − z. Every rank knows W, so w is worked out rather than sent. A 16-bit model's x travels
    in float32.

    Args:
        topology: as for gossip, but an edge goes one way, a list names those that a rank sends
            to, and a matrix need only be column-stochastic.
        rounds: rounds of mixing in each call.
        seed: for the topology `random`.

    Assran et al., "Stochastic Gradient Push for Distributed Deep Learning", 2019.
    """

    ops = ("avg",)
    target = "weights"
    _directed = _buffers_apart = True

    def __init__(
        self,
        topology: Any = "exponential",
        rounds: int = 1,
        seed: int = 0,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.rounds = whole_number("rounds", rounds, 1)
        self._use_topology(topology, seed)

    def _reduce(self, layers: Layers, op: str, denom: Any) -> None:
        steps = [self._round(index, self.rounds) for index in range(self.rounds)]
        x = self._kept("offset", layers)
        # A buffer's statistic must stay between the ranks' values, so it carries nothing over.
        begun = None if layers.pack.only_buffers else self._begun()
        w = np.array(begun or [1.0] * len(steps[0].matrix))
        dense.accumulate(x, layers.tensors(), float(begun is not None))
        for step in steps:
            mix([x], step, op, self.group, layers.pack)
            w = step.matrix @ w
        dense.weighted_sum(layers.tensors(), [x], [1 / w[dist.get_rank(self.group)]])
        torch._foreach_sub_(dense.parts(x, layers.tensors()), layers.tensors())
        if is_accelerator(x.device) or not flags.is_finite(x):
            x.nan_to_num_(0, 0, 0)  # Or weights that are put right would be spoilt again.
        self._begin(w.tolist())
