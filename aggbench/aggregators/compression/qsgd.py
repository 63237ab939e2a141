"""Stochastic quantization."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class QSGDAggregation(CompressedAggregation):
    """Round each element at random to one of a few levels, so that the result is unbiased.

    Args:
        bits: 2, 4 or 8 for each element, with a scale for each block of 512.
        error_feedback: round to nearest instead, and keep the error for later.

    Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and
    Encoding", 2017.
    """

    def __init__(
        self,
        bits: int = 8,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.QSGD(bits)
        super().__init__(codec, error_feedback, use_cuda, decay=decay, group=group)
