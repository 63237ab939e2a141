"""The exact aggregate, by all-reduce."""

from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, exchanges
from aggbench.errors import flag


class AllReduceAggregation(Aggregation):
    """The exact result on every rank, by all-reduce: the baseline, for gradients or weights.

        result = Σ x[i] / ranks        (for `avg`; it has all five ops)

    A float16 mean does not overflow. It loses its smallest values only with `divide_before`, or on
    a GPU beside values near the largest.

    Args:
        world_size: if given, it must be the group's.
        divide_before: divide before summing, which spares a float16 mean on gloo or NCCL its guard
            against overflow.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> aggbench.create("allreduce").agg_grad()(model, op="custom_avg", denom=2)
        >>> model.weight.grad
        tensor([[ 0.5000, -2.0000,  1.0000,  1.5000]])
    """

    claims = frozenset({"exact", "agrees"})
    _agg_elementwise = True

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
        self._agg_expect(world_size=world_size)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        return exchanges.exact(bucket, op, divide_before=self.divide_before)
