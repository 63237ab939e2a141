"""One-bit compression."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs, exchanges
from aggbench.errors import InputError, flag


class SignAggregation(CompressedAggregation):
    """Send one bit for each element, its sign, and the mean magnitude of each block of 2,048.

        message = sign(residual) · the block's mean of |residual|

    Each rank sums one shard for all and encodes it again, so bytes grow with the ranks as
    all-reduce's do. The scales add 1.6% to the bytes.

    One bit has no zero. So a gradient that is always zero, such as an embedding's padding row, is
    sent as positive if its block has other values. Error feedback takes that back, and a vote does
    not: give such a layer to another strategy with `partition`.

    From [Karimireddy et al., 2019](https://arxiv.org/abs/1901.09847); the vote is from
    [Bernstein et al., 2019](https://arxiv.org/abs/1810.05291).

    Args:
        vote: the result has the majority's sign, and the ranks' mean scale. A tie goes to the side
            with the larger scales.
        error_feedback: by default on, except for a vote.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 5.0]])
        >>> aggbench.create("sign").agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 3., -3.,  3.,  3.]])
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
