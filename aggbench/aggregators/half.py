"""All-reduce in 16 bits."""

import math
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.compressed import CompressedAggregation, NotFiniteError
from aggbench.codecs.base import CodecState
from aggbench.codecs.quantized import Half
from aggbench.kernels import half
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Pack


class _HalfAggregation(CompressedAggregation):
    """The sum travels in 16 bits, and is divided afterwards so that small values survive.

    If it overflows, the ranks agree on a power of two that makes it fit, and send again.
    """

    dtype: ClassVar[torch.dtype]

    def __init__(
        self,
        error_feedback: bool = False,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(Half(self.dtype), error_feedback, use_cuda, group=group)
        self._elementwise = not self.error_feedback

    def _default_claims(self) -> set[str]:
        return {"agrees", "tracks_mean"}

    def _compress(self, layers: Layers, alpha: float) -> Tensor | None:
        if self.error_feedback:
            return super()._compress(layers, alpha)
        total, scale = self._sum(layers.tensors(), True, layers.pack)
        half.widen(total, layers.tensors(), alpha / scale, False)
        return None

    def _exchange(
        self, work: Tensor, finite: bool, state: CodecState, layers: Layers, alpha: float
    ) -> Tensor | None:
        total, scale = self._sum([work], finite, layers.pack)
        half.widen(total, layers.tensors(), alpha / scale, False)
        half.narrow(total, [work], scale)
        half.widen(total, [work], -1 / scale, True)
        return None

    def _sum(self, tensors: list[Tensor], finite: bool, pack: Pack) -> tuple[Tensor, float]:
        """The ranks' sum times a scale, and that scale."""
        total = pack.room("half", pack.shape, self.dtype)
        half.narrow(total, tensors, 1.0 if finite else math.nan)
        dist.all_reduce(total, group=self.group)
        if half.is_finite(total):
            return total, 1.0
        extremes = torch.stack([end for tensor in tensors for end in tensor.aminmax()]).double()
        largest = extremes.abs().max().nan_to_num(math.inf, math.inf) + (0 if finite else math.inf)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.group)
        if not largest.isfinite():
            raise NotFiniteError
        room = torch.finfo(self.dtype).max / 2 / dist.get_world_size(self.group)
        scale = 2.0 ** math.floor(math.log2(room / float(largest)))
        half.narrow(total, tensors, scale)
        dist.all_reduce(total, group=self.group)
        return total, scale


class FP16Aggregation(_HalfAggregation):
    """All-reduce in float16: the baseline that other compressors must beat."""

    dtype = torch.float16


class BF16Aggregation(_HalfAggregation):
    """All-reduce in bfloat16, which has float32's range and fewer digits than float16."""

    dtype = torch.bfloat16
