"""All-reduce in 16 bits. The sum is divided afterwards, so that small values survive.

If it overflows, the ranks agree on a power of two that makes it fit, and send again.
"""

import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.exchanges.base import Steps
from aggbench.feedback import Feedback
from aggbench.kernels import flags, half
from aggbench.kernels.dispatch import is_accelerator
from aggbench.kernels.flags import Flag

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket


def all_reduce(bucket: "Bucket", dtype: torch.dtype, feedback: Feedback, scale: float) -> Steps:
    """With no residual, the layers are converted from where they lie, and back."""
    layers, group = bucket._layers, bucket.group
    total = bucket.scratch("half", layers.pack.shape, dtype)
    residual, finite = feedback.accumulate(bucket) if feedback.keeps_residual else (None, True)
    if is_accelerator(total.device):
        # The factor is agreed on first, since the host would have to wait to see an overflow.
        data = (layers.flat() if residual is None else residual).view(-1)
        wide = torch.promote_types(data.dtype, torch.float32)
        agreed = _agree_on_factor([data], finite, dtype, group).to(wide)
        torch.mul(data, agreed, out=total.view(-1))
        if residual is not None:
            data.addcdiv_(total.view(-1), agreed, value=-1)
        yield dist.all_reduce(total, group=group, async_op=bucket.async_op)
        torch.mul(total.view(-1), scale / agreed, out=(result := layers.output()).view(-1))
        return feedback.finish(bucket, agreed.isfinite()[0], result)

    tensors, factor = layers.tensors() if residual is None else [residual], 1.0
    half.narrow(total, tensors, 1.0 if finite else math.nan)
    yield dist.all_reduce(total, group=group, async_op=bucket.async_op)
    if not half.is_finite(total):
        factor = float(_agree_on_factor(tensors, finite, dtype, group))
        if not math.isnan(factor):
            half.narrow(total, tensors, factor)
            dist.all_reduce(total, group=group)
    half.widen(total, layers.tensors(), scale / factor, False)
    if residual is not None:
        half.narrow(total, tensors, factor)
        half.widen(total, tensors, -1 / factor, True)
    return feedback.finish(bucket, not math.isnan(factor))


def _agree_on_factor(
    tensors: list[Tensor], finite: Flag, dtype: torch.dtype, group: dist.ProcessGroup
) -> Tensor:
    """A power of two, at most 1, that makes the sum fit. NaN unless all ranks' data is finite."""
    extremes = torch.stack([end for tensor in tensors for end in tensor.aminmax()]).double()
    largest = extremes.abs().amax(0, keepdim=True).nan_to_num(math.inf, math.inf)
    dist.all_reduce(flags.fill_unless(finite, largest, math.inf), dist.ReduceOp.MAX, group)
    limit = torch.finfo(dtype).max / 2 / group.size()
    factor = (limit / largest).log2().floor().clamp(max=0).exp2()
    return torch.where(largest.isfinite(), factor, math.nan)
