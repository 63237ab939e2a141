"""The exact aggregate, by all-reduce."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.direct import DirectAggregation
from aggbench.backend import default_group, routes
from aggbench.errors import flag
from aggbench.packing.layers import Layers

_REDUCE_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def all_reduce(
    layers: Layers,
    op: str,
    denom: Any,
    group: dist.ProcessGroup | None,
    divide_before: bool = False,
) -> Tensor | None:
    """Over shared memory the layers are reduced where they lie; otherwise they are packed."""
    group = default_group.resolve(group)
    size = group.size()
    shared = routes.shared_memory(group) if layers.pack.device.type == "cpu" else None
    reduce_op, divisor = _REDUCE_OPS.get(op, dist.ReduceOp.SUM), ops.divisor(op, denom, size)
    if shared or size == 1:
        tensors = layers.tensors()
    elif divisor == size and size.bit_count() == 1 and layers.pack.dtype == torch.float32:
        # To divide by a power of two is exact, so it may as well be part of the packing copy.
        tensors, divisor = [layers.packed(1 / size)], 1
    else:
        tensors = [layers.packed()]
    if divide_before and divisor != 1:
        torch._foreach_div_(tensors, divisor)
        divisor = 1
    elif shared and (divisor == size or (divisor != 1 and layers.pack.dtype == torch.float16)):
        # The division happens in float32, before a 16-bit sum could overflow.
        reduce_op, divisor = dist.ReduceOp.AVG, divisor / size
    if shared and not shared.reduce_now(tensors, reduce_op):
        shared.allreduce(tensors, reduce_op).wait()
    elif not shared and size > 1:
        dist.all_reduce(tensors[0], reduce_op, group=group)
    if divisor != 1:
        torch._foreach_div_(tensors, divisor)
    return None if shared or size == 1 else tensors[0]


class AllReduceAggregation(DirectAggregation):
    """The exact result on every rank: the baseline.

    Args:
        world_size: if given, it must be the group's.
        divide_before: divide before summing, so that a 16-bit sum cannot overflow on gloo or
            NCCL. Shared memory sums in float32 and has no need of it.
    """

    claims = frozenset({"exact", "agrees"})
    _elementwise = True

    def __init__(
        self,
        world_size: int | None = None,
        divide_before: bool = False,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.divide_before = flag("divide_before", divide_before)
        self._expect(world_size=world_size)

    def _reduce(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        return all_reduce(layers, op, denom, self.group, self.divide_before)
