"""Top-k sparsification, with Deep Gradient Compression's momentum correction."""

from typing import Any

import torch.distributed as dist
from torch import nn

from aggbench import CompressedAggregation, codecs, exchanges
from aggbench.errors import InputError, flag, number_in
from aggbench.feedback import ErrorFeedback, Feedback, MomentumCorrection


class SparsifiedAggregation(CompressedAggregation):
    """Top-k: send the largest magnitudes as values and indices, and keep the rest for later.

        residual = decay · residual + gradient                (the feedback's `accumulate`)
        message = the top k of residual, which is cleared there       (its `encode`, by `TopK`)
        result = the mean of all ranks' messages              (the exchange `AllGather`)

    An element takes 8 bytes, or 5 with `then=(qsgd:bits=8)`, and bytes grow with the ranks. Indices
    have 32 bits, so a bucket must hold under 2³¹ elements. `sparsified` is an alias.

    From [Stich et al., 2018](https://arxiv.org/abs/1809.07599); `momentum` and `warmup` are those
    of Deep Gradient Compression, [Lin et al., 2018](https://arxiv.org/abs/1712.01887).

    Args:
        model: not needed; state is made on the first call.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        ratio: the share of each bucket's elements to send, rounded. At least one is sent.
        momentum: a velocity takes the gradient's place, and is cleared where it was sent. It
            replaces the optimizer's momentum, which should then be zero.
        warmup: steps over which the share falls geometrically to `ratio`.
        error_feedback: keep what a message left out, and add it to the next gradient.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        then: a codec, or its spec, that encodes the values again.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> aggregate = aggbench.create("topk:ratio=0.25").agg_grad()
        >>> for _ in range(2):
        ...     model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        ...     aggregate(model)
        ...     print(model.weight.grad)
        tensor([[ 0., -4.,  0.,  0.]])
        tensor([[0., 0., 0., 6.]])
    """

    momentum = 0.0

    def __init__(
        self,
        model: nn.Module | None = None,
        use_cuda: bool = False,
        *,
        ratio: float = 0.01,
        momentum: float = 0.0,
        warmup: int = 0,
        error_feedback: bool = True,
        decay: float = 1.0,
        then: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.momentum = number_in("momentum", momentum, "[0, 1)")
        if momentum and not flag("error_feedback", error_feedback):
            raise InputError("momentum builds on the residual: leave error_feedback on")
        super().__init__(
            codecs.TopK(ratio, warmup),
            error_feedback,
            use_cuda,
            decay=decay,
            then=then,
            exchange=exchanges.AllGather(),
            group=group,
        )

    @property
    def _agg_feedback(self) -> Feedback:
        plain = super()._agg_feedback
        if self.momentum and isinstance(plain, ErrorFeedback):
            return MomentumCorrection(self.momentum, plain.decay)
        return plain
