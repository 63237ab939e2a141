"""Random-k sparsification."""

import math

import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.compressed import CompressedAggregation, Exchanged
from aggbench.codecs.base import CodecState
from aggbench.codecs.sparse import RandomK
from aggbench.kernels import dense, flags, sparse
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers


class RandomKAggregation(CompressedAggregation):
    """All ranks pick the same random elements, so only values travel, and they all-reduce.

    Args:
        ratio: the share of each bucket's elements to send, and at least one.
        error_feedback: without it, values are scaled by 1 / ratio and the result is unbiased.

    Stich et al., "Sparsified SGD with Memory", 2018.
    """

    codec: RandomK

    def __init__(
        self,
        ratio: float = 0.01,
        error_feedback: bool = True,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(RandomK(ratio), error_feedback, use_cuda, group=group)

    def _default_claims(self) -> set[str]:
        return {"agrees", "tracks_mean"} | (set() if self.error_feedback else {"unbiased"})

    def _exchange(
        self, work: Tensor, finite: Flag, state: CodecState, layers: Layers, alpha: float
    ) -> Exchanged:
        indices = self.codec.draw(work, state.shared_seed)
        values = self.codec.values(work, indices, state, self.error_feedback)
        dist.all_reduce(flags.fill_unless(finite, values, math.nan), group=self.group)
        output = dense.clear(self._output(work, layers))
        sparse.scatter_add(output.view(-1), indices, values, alpha)
        return output, flags.is_finite(values)
