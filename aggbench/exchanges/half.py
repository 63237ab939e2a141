"""All-reduce in 16 bits. The sum is divided afterwards, so that small values survive.

If it overflows, the ranks agree on a power of two that makes it fit, and send those pieces again.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import routes
from aggbench.exchanges import stretches, uncompressed
from aggbench.exchanges.base import Steps
from aggbench.exchanges.pipeline import Piece, Pipeline
from aggbench.feedback import Feedback
from aggbench.kernels import blocks, flags, half
from aggbench.kernels.dispatch import is_accelerator
from aggbench.kernels.flags import Flag
from aggbench.kernels.layers import Joined

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

# So many 16-bit values stay in the cache from their conversion to their sum, and back.
_CACHED = 2**20


def all_reduce(bucket: "Bucket", dtype: torch.dtype, feedback: Feedback, scale: float) -> Steps:
    """With no residual, the layers are converted from where they lie, and back."""
    if bucket.dtype.itemsize == 2 and not feedback.keeps_residual:
        return _as_it_is(bucket, scale)
    is_on_device = is_accelerator(bucket._layers.pack.device)
    return (_on_device if is_on_device else _on_host)(bucket, dtype, feedback, scale)


def _as_it_is(bucket: "Bucket", scale: float) -> Steps:
    """A 16-bit model has nothing to gain from a conversion."""
    divisor = float(f"{1 / scale:.15g}")  # 1 / (1 / 49) is not 49.
    yield from uncompressed.reduce(bucket, dist.ReduceOp.SUM, divisor)
    layers = bucket._layers
    tensors = [layers.flat()] if is_accelerator(layers.pack.device) else layers.tensors()
    if (finite := flags.is_finite(tensors)) is not True:
        for tensor in tensors:
            flags.fill_unless(finite, tensor, math.nan)
    return None


def _pipeline(bucket: "Bucket", dtype: torch.dtype, cached: int) -> tuple[Pipeline, Tensor]:
    size = bucket._layers.pack.shape.numel()
    pipeline = Pipeline(bucket, size, size * dtype.itemsize, 1, cached)
    return pipeline, bucket.scratch("half", (pipeline.slots, pipeline.length), dtype)


def _on_host(bucket: "Bucket", dtype: torch.dtype, feedback: Feedback, scale: float) -> Steps:
    group, shared = bucket.group, routes.shared_memory(bucket.group)
    # A piece that fits one core's cache would leave the other threads idle.
    pipeline, buffers = _pipeline(bucket, dtype, _CACHED if shared and shared.threads == 1 else 0)
    residual, finite = feedback.accumulate(bucket) if feedback.keeps_residual else (None, True)
    results = Joined(bucket._layers.tensors())
    data, overflown = results if residual is None else Joined([residual]), list[Piece]()

    def steps(piece: Piece, factor: float = 1.0) -> Iterator[Any]:
        total, tensors = buffers[piece.slot, : piece.stop - piece.start], data.between(*piece[:2])
        half.narrow(total, tensors, factor if finite else math.nan)
        yield routes.sum_in_place(total, group, piece.async_op)
        if not flags.is_finite(total):
            overflown.append(piece._replace(async_op=False))
        elif residual is None:
            half.widen(total, tensors, scale / factor, False)
        else:
            half.widen(total, results.between(*piece[:2]), scale / factor, False)
            half.narrow(total, tensors, factor)
            half.widen(total, tensors, -1 / factor, True)

    yield from pipeline.run(steps)
    if again := [*overflown]:
        overflown.clear()
        tensors = [tensor for piece in again for tensor in data.between(*piece[:2])]
        if math.isnan(factor := float(_agree_on_factor(tensors, finite, dtype, group))):
            overflown += again
        for piece in () if overflown else again:
            yield from steps(piece, factor)
    stretches.finish_in_layers(bucket, feedback, not overflown)
    return None


def _on_device(bucket: "Bucket", dtype: torch.dtype, feedback: Feedback, scale: float) -> Steps:
    """The factor is agreed on first, since the host would have to wait to see an overflow."""
    layers, group, (pipeline, buffers) = bucket._layers, bucket.group, _pipeline(bucket, dtype, 0)
    residual, finite = feedback.accumulate(bucket) if feedback.keeps_residual else (None, True)
    data, result = (layers.flat() if residual is None else residual).view(-1), layers.output()
    factor = _agree_on_factor([data], finite, dtype, group).to(blocks.wide(data))
    inverse = scale / factor

    def steps(piece: Piece) -> Iterator[Any]:
        total, part = buffers[piece.slot, : piece.stop - piece.start], slice(*piece[:2])
        torch.mul(data[part], factor, out=total)
        if residual is not None:
            data[part].addcdiv_(total, factor, value=-1)
        yield dist.all_reduce(total, group=group, async_op=piece.async_op)
        torch.mul(total, inverse, out=result.view(-1)[part])

    yield from pipeline.run(steps)
    return feedback.finish(bucket, factor.isfinite()[0], result)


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
