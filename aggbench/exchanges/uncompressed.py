"""The exact exchange."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import routes
from aggbench.kernels.dispatch import is_accelerator
from aggbench.kernels.flags import is_finite
from aggbench.packing.layers import Layers

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

_CPU = torch.device("cpu")
_REDUCE_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def exact(
    bucket: "Bucket", op: str, data: Tensor | None = None, *, divide_before: bool = False
) -> Generator[Any, None, None]:
    """All-reduce a bucket's layers in place, on the bucket's group.

    Over shared memory the layers are reduced where they lie; otherwise they are packed.

    Args:
        bucket: the bucket of this call.
        op: `avg`, `sum`, `min`, `max` or `custom_avg`.
        data: a tensor to reduce in place of the layers.
        divide_before: divide before summing, which loses the smallest values, and spares a float16
            mean on gloo or NCCL its guard against overflow.

    Returns:
        A generator, for `yield from` in `_agg_bucket`.

    Examples:
        >>> import aggbench, torch
        >>> class Exact(aggbench.Aggregation):
        ...     def _agg_bucket(self, bucket, op):
        ...         yield from aggbench.exchanges.exact(bucket, op)
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[6.0]])
        >>> Exact().agg_grad()(model, op="custom_avg", denom=3)
        >>> model.weight.grad
        tensor([[2.]])
    """
    reduce_op = _REDUCE_OPS.get(op, dist.ReduceOp.SUM)
    return reduce(bucket, reduce_op, bucket.divisor(op), data, divide_before)


def reduce(
    bucket: "Bucket",
    reduce_op: Any,
    divisor: float,
    data: Tensor | None = None,
    divide_before: bool = False,
) -> Generator[Any, None, None]:
    """As `exact`, with one of torch's ops and any divisor."""
    layers = bucket._layers if data is None else Layers.of(data)
    group, dtype = bucket.group, layers.pack.dtype
    size = group.size()
    shared = routes.shared_memory(group) if layers.pack.device == _CPU else None
    if shared or size == 1:
        tensors = layers.tensors()
    elif divisor == size and size.bit_count() == 1 and dtype == torch.float32:
        # To divide by a power of two is exact, so it may as well be part of the packing copy.
        tensors, divisor = [layers.flat(1 / size)], 1
    else:
        tensors = [layers.flat()]
    if divide_before and divisor != 1:
        torch_private.foreach_div_(tensors, divisor)
        divisor = 1
    elif shared and (divisor == size or (divisor != 1 and dtype == torch.float16)):
        # The division happens in float32, before a 16-bit sum could overflow.
        reduce_op, divisor = dist.ReduceOp.AVG, divisor / size
    if shared:
        yield shared.reduce_in_place(tensors, reduce_op, bucket.async_op)
    elif size > 1 and dtype == torch.float16 and abs(divisor) > 1:
        yield from _float16_mean(bucket, tensors[0], divisor)
        divisor = 1
    elif size > 1:
        yield dist.all_reduce(tensors[0], reduce_op, group=group, async_op=bucket.async_op)
    elif bucket.async_op:
        yield []  # Ranks on a larger group start their next bucket here.
    if divisor != 1:
        torch_private.foreach_div_(tensors, divisor)
    if data is not None:
        layers.store(None)
    else:
        bucket._return_layers()


def _float16_mean(bucket: "Bucket", data: Tensor, divisor: float) -> Generator[Any, None, None]:
    """To divide first would lose the smallest values, and to sum first the largest."""
    group = bucket.group
    shrink = 2.0 ** -(group.size() - 1).bit_length()
    if is_accelerator(data.device):
        # The ranks agree beforehand, since the host would have to wait to see an overflow.
        largest = torch.stack(data.aminmax()).abs().amax(0, keepdim=True).float().nan_to_num(0)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        factor = torch.where(largest[0] > torch.finfo(data.dtype).max * shrink, shrink, 1)
        yield dist.all_reduce(data.mul_(factor), group=group, async_op=bucket.async_op)
        data.div_(factor.float() * divisor)
        return
    own = data.clone()
    yield dist.all_reduce(data, group=group, async_op=bucket.async_op)
    data /= divisor
    if not is_finite(data):
        dist.all_reduce(own.mul_(shrink), group=group)
        torch.where(data.isfinite(), data, own.div_(shrink * divisor), out=data)
