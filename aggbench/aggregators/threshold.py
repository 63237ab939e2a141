"""Sparsification by a fixed threshold."""

import torch.distributed as dist

from aggbench.aggregators.compressed import CompressedAggregation
from aggbench.codecs.sparse import Threshold


class ThresholdAggregation(CompressedAggregation):
    """Send every element above a magnitude, and keep the rest for later.

    Args:
        magnitude: in the gradients' own units. It bounds each element of the residual.

    Sahu et al., "Rethinking gradient sparsification as total error minimization", 2021.
    """

    def __init__(
        self,
        magnitude: float = 0.01,
        error_feedback: bool = True,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(Threshold(magnitude), error_feedback, use_cuda, group=group)
