"""DiLoCo whose changes are sparse, in two bits, with a residual in place of outer momentum."""

import torch.distributed as dist

from aggbench import CompressedAggregation, DiLoCoAggregation, codecs, exchanges


class SparseLoCoAggregation(DiLoCoAggregation):
    """Every `period` calls, each rank sends a few elements of its change in 14 bits each.

        residual = decay · residual + (anchor − weights)
        message = the top k of each block of residual, in 2 bits
        residual = residual − decode(message)
        anchor = anchor − outer_lr · the mean of the messages,  weights = anchor

    Args:
        k, block: the elements that are sent, out of so many.
        average: an element's mean is over `all` ranks as in the paper, or over its `senders`.
        fragments, delay, alpha, offload: as for DiLoCo.

    Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025.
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
