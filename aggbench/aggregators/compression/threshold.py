"""Sparsification by a fixed threshold."""

from typing import Any

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs


class ThresholdAggregation(CompressedAggregation):
    """Send every element above a magnitude, and keep the rest for later.

        residual = decay · residual + gradient
        message = residual where |residual| > magnitude, which is cleared there

    Messages are padded to the longest rank's and all-gathered, so bytes grow with the ranks. On a
    GPU the host waits for that length in each bucket.

    From [Sahu et al., 2021](https://arxiv.org/abs/2108.00951).

    Args:
        magnitude: in the gradients' own units. It bounds each element of the residual.
        error_feedback: keep what a message left out, and add it to the next gradient.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        then: a codec, or its spec, that encodes the values again.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> aggbench.create("threshold:magnitude=1.5").agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 0., -4.,  2.,  3.]])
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
