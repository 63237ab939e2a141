"""Stochastic quantization."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class QSGDAggregation(CompressedAggregation):
    """QSGD: round each element at random to one of a few levels, so that the result is unbiased.

        step = the block's largest magnitude / (2^(bits − 1) − 1)
        message = floor(gradient / step + a uniform draw from 0 to 1)

    Each rank sums one shard for all and encodes it again, so bytes grow with the ranks as
    all-reduce's do. The scales add 1 to 3% to the bytes.

    From [Alistarh et al., 2017](https://arxiv.org/abs/1610.02132).

    Args:
        bits: 2, 4 or 8 for each element, with a scale for each block of 512.
        error_feedback: round to nearest instead, and keep the error for later.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(512, 1, bias=False)
        >>> model.weight.grad = torch.linspace(-1, 1, 512).view(1, 512)
        >>> aggbench.create("qsgd:bits=2").agg_grad()(model)
        >>> model.weight.grad.unique()
        tensor([-1.,  0.,  1.])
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
