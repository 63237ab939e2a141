"""Top-k sparsification, with Deep Gradient Compression's momentum correction."""

import torch.distributed as dist
from torch import Tensor, nn

from aggbench.aggregators.compressed import CompressedAggregation
from aggbench.codecs.base import CodecState, Message
from aggbench.codecs.sparse import TopK
from aggbench.errors import InputError, number_in
from aggbench.kernels import dense, sparse
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers


class SparsifiedAggregation(CompressedAggregation):
    """Send the largest magnitudes as values and indices, and keep the rest for later.

    With momentum, the velocity takes the gradient's place and is cleared where it was sent:

        velocity = momentum · velocity + gradient
        residual = residual + velocity
        send the top k of residual, and set both to zero there

    Args:
        model: not needed; state is made on the first call.
        ratio: the share of each bucket's elements to send, and at least one.
        momentum: replaces the optimizer's momentum, which should then be zero.
        warmup: steps over which the share falls geometrically to `ratio`.

    Stich et al., "Sparsified SGD with Memory", 2018; Lin et al., "Deep Gradient Compression", 2018.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        use_cuda: bool = False,
        *,
        ratio: float = 0.01,
        momentum: float = 0.0,
        warmup: int = 0,
        error_feedback: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.momentum = number_in("momentum", momentum, "[0, 1)")
        super().__init__(TopK(ratio, warmup), error_feedback, use_cuda, group=group)
        if self.momentum and not self.error_feedback:
            raise InputError("momentum builds on the residual: leave error_feedback on")
        self.warmup = warmup

    def _default_claims(self) -> set[str]:
        return {"agrees"} if self.momentum else super()._default_claims()

    def _accumulate(self, work: Tensor, layers: Layers) -> Flag:
        if not self.momentum:
            return super()._accumulate(work, layers)
        velocity = self._kept("velocity", layers)
        dense.accumulate(velocity, layers.tensors(), self.momentum)
        return dense.accumulate(work, [velocity], 1.0)

    def _encode(self, work: Tensor, state: CodecState, layers: Layers) -> Message:
        values, indices = super()._encode(work, state, layers)
        if self.momentum:
            sparse.take(self._kept("velocity", layers), indices, True)
        return values, indices

    def _carried(self, layers: Layers) -> list[Tensor]:
        velocity = [self._kept("velocity", layers)] if self.momentum else []
        return super()._carried(layers) + velocity
