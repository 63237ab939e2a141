"""Sparsification by a fixed threshold."""

from typing import Any

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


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
        decay: float = 1.0,
        then: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.Threshold(magnitude)
        super().__init__(codec, error_feedback, use_cuda, decay=decay, then=then, group=group)
