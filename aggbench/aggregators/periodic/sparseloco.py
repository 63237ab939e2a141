"""DiLoCo whose changes are sparse, in two bits, with a residual in place of outer momentum."""

import torch.distributed as dist

from aggbench import CompressedAggregation, DiLoCoAggregation, codecs, exchanges


class SparseLoCoAggregation(DiLoCoAggregation):
    """SparseLoCo: every `period` calls, each rank sends a few elements of its change in 14 bits
    each.

        residual = decay · residual + (anchor − weights)
        message = the top k of each block of residual, in 2 bits
        residual = residual − decode(message)
        anchor = anchor − outer_lr · the mean of the messages,  weights = anchor

    It is `diloco` with no outer momentum around `blocktopk:decay=0.95,then=codebook`. Messages are
    all-gathered, so bytes grow with the ranks. The authors' deployed code cuts matrices into 64 ×
    64 tiles, and has one codebook for each tensor. Here a block is consecutive elements of a
    bucket, and there is a codebook for each 4,096 values that are sent.

    From [Sarfi et al., 2025](https://arxiv.org/abs/2508.15706).

    Args:
        period: calls per exchange.
        k: the elements that are sent from each block.
        block: the elements in a block.
        decay: multiplies the residual in each exchange.
        outer_lr: the rate of the outer step.
        average: an element's mean is over `all` ranks as in the paper, or over its `senders` as in
            the deployed code.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        fragments: parts of the model that take turns, as for `diloco`.
        delay: the calls for which a fragment's change travels, as for `diloco`.
        alpha: the share of its own weights that a rank keeps, as for `diloco`.
        offload: keep the anchor in the host's memory, as for `diloco`.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> aggregate = aggbench.create("sparseloco:period=2,k=1,block=2").agg_model()
        >>> for step in range(3):  # As local steps would move them.
        ...     _ = model.weight.data.copy_(step * torch.tensor([[1.0, 4.0, 3.0, 2.0]]))
        ...     aggregate(model)
        >>> model.weight.data  # Each pair's larger change, 8 and 6, in one bin of the codebook.
        tensor([[0., 7., 7., 0.]])
    """

    def __init__(
        self,
        period: int = 30,
        k: int = 64,
        block: int = 4096,
        decay: float = 0.95,
        outer_lr: float = 1.0,
        average: str = "all",
        use_cuda: bool = False,
        *,
        fragments: int = 1,
        delay: int = 0,
        alpha: float = 0.0,
        offload: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec = codecs.Chain(codecs.BlockTopK(k, block), codecs.Codebook())
        inner = CompressedAggregation(codec, decay=decay, exchange=exchanges.AllGather(average))
        super().__init__(
            period,
            inner,
            outer_lr,
            0,
            use_cuda,
            fragments=fragments,
            delay=delay,
            alpha=alpha,
            offload=offload,
            group=group,
        )
