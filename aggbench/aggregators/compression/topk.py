"""Top-k sparsification, with Deep Gradient Compression's momentum correction."""

from typing import Any

import torch.distributed as dist
from torch import nn

from aggbench import CompressedAggregation, codecs, exchanges
from aggbench.errors import InputError, flag, number_in
from aggbench.feedback import ErrorFeedback, Feedback, MomentumCorrection


class SparsifiedAggregation(CompressedAggregation):
    """Send the largest magnitudes as values and indices, and keep the rest for later.

        residual = decay · residual + gradient                (the feedback's `accumulate`)
        message = the top k of residual, which is cleared there       (its `encode`, by `TopK`)
        result = the mean of all ranks' messages              (the exchange `AllGather`)

    Args:
        model: not needed; state is made on the first call.
        ratio: the share of each bucket's elements to send, and at least one.
        momentum: a velocity takes the gradient's place, and is cleared where it was sent. It
            replaces the optimizer's momentum, which should then be zero.
        warmup: steps over which the share falls geometrically to `ratio`.
        error_feedback, decay: whether the residual is kept, and what multiplies it in each call.
        then: a codec, or its spec, for the values.

    `CompressedAggregation._agg_bucket` joins those parts, and `AllGather.run` runs them.

    Stich et al., "Sparsified SGD with Memory", 2018; Lin et al., "Deep Gradient Compression", 2018.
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
