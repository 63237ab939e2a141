"""Eight-bit floats."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class FP8Aggregation(CompressedAggregation):
    """Send float8_e4m3fn with a scale for each block of 512. Each rank sums a shard in float32.

    Micikevicius et al., "FP8 Formats for Deep Learning", 2022.
    """

    def __init__(
        self,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(codecs.FP8(), error_feedback, use_cuda, decay=decay, group=group)
