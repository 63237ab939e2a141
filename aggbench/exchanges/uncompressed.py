"""The exact exchange."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import routes
from aggbench.packing.layers import Layers

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

_CPU = torch.device("cpu")
_REDUCE_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def exact(
    bucket: "Bucket", op: str, data: Tensor | None = None, *, divide_before: bool = False
) -> Generator[Any, None, None]:
    """All-reduce a bucket's layers in place, or else `data`, on the bucket's group.

    Over shared memory the layers are reduced where they lie; otherwise they are packed.

    Args:
        divide_before: divide before summing, so that a 16-bit sum cannot overflow on gloo or
            NCCL. Shared memory sums in float32 and has no need of it.
    """
    layers = bucket._layers if data is None else Layers.of(data)
    group, dtype = bucket.group, layers.pack.dtype
    size = group.size()
    shared = routes.shared_memory(group) if layers.pack.device == _CPU else None
    reduce_op, divisor = _REDUCE_OPS.get(op, dist.ReduceOp.SUM), bucket.divisor(op)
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
    elif size > 1:
        yield dist.all_reduce(tensors[0], reduce_op, group=group, async_op=bucket.async_op)
    if divisor != 1:
        torch_private.foreach_div_(tensors, divisor)
    if data is not None:
        layers.store(None)
