"""One-bit compression."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs, exchanges
from aggbench.errors import InputError, flag


class SignAggregation(CompressedAggregation):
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
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.vote = flag("vote", vote)
        error_feedback = not self.vote if error_feedback is None else error_feedback
        if self.vote and not self.claims:
            self.claims = {"agrees"}  # A vote does not aim at the mean.
        super().__init__(codecs.Sign(), error_feedback, use_cuda, decay=decay, group=group)
        if self.vote and not self._agg_exchange.suits(self.codec, self._agg_feedback):
            raise InputError("a vote takes no feedback of your own: pass true or false")

    @property
    def _agg_exchange(self) -> exchanges.Exchange:
        return exchanges.MajorityVote() if self.vote else super()._agg_exchange
