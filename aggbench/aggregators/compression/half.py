"""All-reduce in 16 bits."""

import torch
import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class FP16Aggregation(CompressedAggregation):
    """All-reduce in float16: the baseline that other compressors must beat."""

    def __init__(
        self,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.Half(torch.float16)
        super().__init__(codec, error_feedback, use_cuda, decay=decay, group=group)


class BF16Aggregation(CompressedAggregation):
    """All-reduce in bfloat16, which has float32's range and fewer digits than float16."""

    def __init__(
        self,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.Half(torch.bfloat16)
        super().__init__(codec, error_feedback, use_cuda, decay=decay, group=group)
