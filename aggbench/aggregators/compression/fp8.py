"""Eight-bit floats."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class FP8Aggregation(CompressedAggregation):
    """Send gradients as 8-bit floats, with a scale for each block of 512.

        scale = the block's largest magnitude / 448,  message = float8_e4m3fn(gradient / scale)

    Each rank sums one shard for all in float32 and encodes it again, so bytes grow with the ranks
    as all-reduce's do. The format is from
    [Micikevicius et al., 2022](https://arxiv.org/abs/2209.05433).

    Args:
        error_feedback: keep what a message left out, and add it to the next gradient.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[448.0, 100.0, 1.1, -3.3]])
        >>> aggbench.create("fp8").agg_grad()(model)
        >>> model.weight.grad.tolist()
        [[448.0, 96.0, 1.125, -3.25]]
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
