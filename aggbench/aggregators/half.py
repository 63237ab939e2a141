"""All-reduce in 16 bits."""

import math
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators.compressed import CompressedAggregation, Exchanged
from aggbench.codecs.base import CodecState
from aggbench.codecs.quantized import Half
from aggbench.kernels import flags, half
from aggbench.kernels.dispatch import is_accelerator
from aggbench.kernels.flags import Flag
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

    def _compress(self, layers: Layers, alpha: float) -> Exchanged:
        if self.error_feedback:
            return super()._compress(layers, alpha)
        if is_accelerator(layers.pack.device):
            return self._exchange_on_device(layers.packed(), True, layers, alpha)
        total, scale = self._sum(layers.tensors(), True, layers.pack)
        half.widen(total, layers.tensors(), alpha / scale, False)
        return None, not math.isnan(scale)

    def _exchange(
        self, work: Tensor, finite: Flag, state: CodecState, layers: Layers, alpha: float
    ) -> Exchanged:
        if is_accelerator(work.device):
            return self._exchange_on_device(work, finite, layers, alpha)
        total, scale = self._sum([work], finite, layers.pack)
        half.widen(total, layers.tensors(), alpha / scale, False)
        half.narrow(total, [work], scale)
        half.widen(total, [work], -1 / scale, True)
        return None, not math.isnan(scale)

    def _sum(self, tensors: list[Tensor], finite: Flag, pack: Pack) -> tuple[Tensor, float]:
        """The ranks' sum times a scale, and that scale."""
        total = pack.room("half", pack.shape, self.dtype)
        half.narrow(total, tensors, 1.0 if finite else math.nan)
        dist.all_reduce(total, group=self.group)
        if half.is_finite(total):
            return total, 1.0
        if not math.isnan(scale := float(self._agree_on_scale(tensors, finite))):
            half.narrow(total, tensors, scale)
            dist.all_reduce(total, group=self.group)
        return total, scale

    def _agree_on_scale(self, tensors: list[Tensor], finite: Flag) -> Tensor:
        """A power of two, at most 1, that makes the sum fit. NaN if any rank's data is spoilt."""
        extremes = torch.stack([end for tensor in tensors for end in tensor.aminmax()]).double()
        largest = extremes.abs().amax(0, keepdim=True).nan_to_num(math.inf, math.inf)
        dist.all_reduce(flags.fill_unless(finite, largest, math.inf), dist.ReduceOp.MAX, self.group)
        room = torch.finfo(self.dtype).max / 2 / dist.get_world_size(self.group)
        scale = (room / largest).log2().floor().clamp(max=0).exp2()
        return torch.where(largest.isfinite(), scale, math.nan)

    def _exchange_on_device(
        self, work: Tensor, finite: Flag, layers: Layers, alpha: float
    ) -> Exchanged:
        """The scale is agreed on first, since the host would have to wait to see an overflow."""
        wide, flat = torch.promote_types(work.dtype, torch.float32), work.view(-1)
        scale = self._agree_on_scale([work], finite).to(wide)
        total = layers.pack.room("half", layers.pack.shape, self.dtype).view(-1)
        torch.mul(flat, scale, out=total)
        if self.error_feedback:
            flat.addcdiv_(total, scale, value=-1)
        dist.all_reduce(total, group=self.group)
        output = layers.output()
        torch.mul(total, alpha / scale, out=output.view(-1))
        return output, scale.isfinite()[0]


class FP16Aggregation(_HalfAggregation):
    """All-reduce in float16: the baseline that other compressors must beat."""

    dtype = torch.float16


class BF16Aggregation(_HalfAggregation):
    """All-reduce in bfloat16, which has float32's range and fewer digits than float16."""

    dtype = torch.bfloat16
