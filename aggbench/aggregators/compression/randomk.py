"""Random-k sparsification."""

from typing import Any

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class RandomKAggregation(CompressedAggregation):
    """All ranks pick the same random elements, so only values travel, and they all-reduce.

        residual = decay · residual + gradient
        message = residual at k shared random places, which are cleared

    It takes one element from each of k equal stretches, rather than k freely. With `then`, messages
    are all-gathered, so bytes grow with the ranks.

    From [Stich et al., 2018](https://arxiv.org/abs/1809.07599).

    Args:
        ratio: the share of each bucket's elements to send. At least one is sent.
        error_feedback: without it, values are scaled by 1 / ratio and the result is unbiased.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        then: a codec, or its spec, that encodes the values again.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(100, 1, bias=False)
        >>> model.weight.grad = torch.ones(1, 100)
        >>> aggbench.create("randomk:ratio=0.1").agg_grad()(model)
        >>> model.weight.grad.count_nonzero().item()
        10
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
