"""The exact aggregate, by all-reduce."""

from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, exchanges
from aggbench.errors import flag


class AllReduceAggregation(Aggregation):
    """The exact result on every rank: the baseline.

    Args:
        world_size: if given, it must be the group's.
        divide_before: divide before summing, which loses the smallest values, and spares a
            float16 mean on gloo or NCCL its guard against overflow.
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
