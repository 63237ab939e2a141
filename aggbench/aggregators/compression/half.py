"""All-reduce in 16 bits."""

import torch
import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class FP16Aggregation(CompressedAggregation):
    """All-reduce in float16: the baseline that other compressors must beat.

        result = Σ float16(gradient) / ranks

    It divides after summing, so that small values survive. If the sum overflows, the ranks agree on
    a power of two to scale by, and send the pieces that overflowed again. On a GPU they agree
    beforehand, in one more tiny all-reduce.

    On a model that has 16 bits already it is `allreduce` in the model's dtype, except that an
    infinity or a NaN on any rank makes the whole bucket NaN.

    Args:
        error_feedback: keep what a message left out, and add it to the next gradient.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[3.14159]])
        >>> aggbench.create("fp16").agg_grad()(model)
        >>> model.weight.grad.item()
        3.140625
    """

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
    """All-reduce in bfloat16, which has float32's range and fewer digits than float16.

        result = Σ bfloat16(gradient) / ranks

    It treats an overflow, and a model that has 16 bits already, as `fp16` does.

    Args:
        error_feedback: keep what a message left out, and add it to the next gradient.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[100_000.0]])
        >>> aggbench.create("bf16").agg_grad()(model)
        >>> model.weight.grad.item()
        99840.0
    """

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
