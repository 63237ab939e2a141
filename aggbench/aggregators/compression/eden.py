"""Unbiased quantization after a random rotation."""

import torch.distributed as dist

from aggbench import CompressedAggregation, codecs, exchanges


class EDENAggregation(CompressedAggregation):
    """Each rank rotates its gradient in its own way, so the ranks' errors average out.

        y = rotate(gradient),  c = the nearest centroids of a normal law to y · √d / ‖y‖
        result = the mean of all ranks' rotate⁻¹(c) · ‖y‖² / ⟨c, y⟩

    Args:
        bits: 1 to 4 for each element, with a scale for each block of 4,096.
        error_feedback: scale for the least error instead, and keep that for later.

    Vargaftik et al., "EDEN: Communication-Efficient and Robust Distributed Mean Estimation for
    Federated Learning", 2022.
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
