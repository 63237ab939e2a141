"""Random-k sparsification."""

from typing import Any

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class RandomKAggregation(CompressedAggregation):
    """All ranks pick the same random elements, so only values travel, and they all-reduce.

    Args:
        ratio: the share of each bucket's elements to send, and at least one.
        error_feedback: without it, values are scaled by 1 / ratio and the result is unbiased.

    Stich et al., "Sparsified SGD with Memory", 2018.
    """

    def __init__(
        self,
        ratio: float = 0.01,
        error_feedback: bool = True,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        then: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.RandomK(ratio)
        super().__init__(codec, error_feedback, use_cuda, decay=decay, then=then, group=group)
