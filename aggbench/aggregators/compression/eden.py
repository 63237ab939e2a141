"""Unbiased quantization after a random rotation."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs, exchanges


class EDENAggregation(CompressedAggregation):
    """EDEN: each rank rotates its gradient in its own way and rounds it, so the errors average out.

        y = rotate(gradient),  c = the nearest centroids of a normal law to y · √d / ‖y‖
        result = the mean of all ranks' rotate⁻¹(c) · ‖y‖² / ⟨c, y⟩

    It is unbiased with no residual. Messages are all-gathered, so bytes grow with the ranks. At 1,
    2, 3 and 4 bits, the relative squared error of a mean of equal inputs is 0.571, 0.133, 0.036 and
    0.0096, divided by the number of ranks.

    The rotation is two rounds of random signs and a Hadamard transform, and is not uniformly
    random. That leaves a bias in a block where only two or three elements are not zero: 0.5% of the
    smaller of two, and 7% in a tensor of 64 elements.

    From [Vargaftik et al., 2022](https://arxiv.org/abs/2108.08842).

    Args:
        bits: 1 to 4 for each element, with a scale for each block of 4,096.
        error_feedback: scale for the least error instead, and keep that error for later.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(256, 256, bias=False)
        >>> model.weight.grad = torch.ones(256, 256)
        >>> aggbench.create("eden:bits=2").agg_grad()(model)
        >>> round((model.weight.grad - 1).square().mean().item(), 2)
        0.13
    """

    def __init__(
        self,
        bits: int = 2,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        # By shards the sum would be encoded again, with an error that no number of ranks shrinks.
        codec, gather = codecs.EDEN(bits), exchanges.AllGather()
        super().__init__(codec, error_feedback, use_cuda, decay=decay, exchange=gather, group=group)
