"""One-bit compression."""

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.sharded import ShardedAggregation
from aggbench.codecs.base import CodecState
from aggbench.codecs.quantized import Sign
from aggbench.errors import flag
from aggbench.kernels import blocks


class SignAggregation(ShardedAggregation):
    """Send each element's sign, and the mean magnitude of each block of 2,048.

    Args:
        vote: the result has the majority's sign, and the ranks' mean scale. A tie goes to the
            side with the larger scales.
        error_feedback: by default on, except for a vote.

    Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression Schemes", 2019;
    Bernstein et al., "signSGD with Majority Vote is Communication Efficient and Fault
    Tolerant", 2019.
    """

    def __init__(
        self,
        vote: bool = False,
        error_feedback: bool | None = None,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.vote = flag("vote", vote)
        error_feedback = not self.vote if error_feedback is None else error_feedback
        super().__init__(Sign(), error_feedback, use_cuda, group=group)

    def _default_claims(self) -> set[str]:
        return {"agrees"} if self.vote else super()._default_claims()

    def _encodes_own_shard(self) -> bool:
        return self.vote

    def _combine(
        self, shard: Tensor, spare: Tensor, received: Tensor, total: Tensor, state: CodecState
    ) -> None:
        if not self.vote:
            return super()._combine(shard, spare, received, total, state)
        scales = [blocks.fields(message, len(shard), Sign.block)[0] for message in received]
        summed = torch.stack(scales).sum(0)
        for sender, (message, scale) in enumerate(zip(received, scales, strict=True)):
            # One vote each, and up to half a vote among them to break ties. Zeros abstain.
            scale.copy_(torch.where(scale > 0, 1 + scale / summed / 2, 0))
            self.codec.read(spare, message, 1.0, sender > 0)
        self.codec.write(spare, total, None, False)
        blocks.fields(total, len(shard), Sign.block)[0].copy_(summed)
