"""Local steps, and an average of the weights every so many of them."""

from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, DiLoCoAggregation, exchanges


class LocalSGDAggregation(DiLoCoAggregation):
    """Ranks train on their own, and average their weights on every `period`-th call.

    With `inner` it is DiLoCo with an outer rate of 1 and no outer momentum:

        anchor = anchor − inner(anchor − weights),  weights = anchor

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that carries the change since the anchor.

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.
    """

    _agg_ignores_shapes = True

    def __init__(
        self,
        period: int = 8,
        inner: Any = None,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(period, inner, 1, 0, use_cuda, group=group)
        if inner is None:
            self.ops, self.claims = Aggregation.ops, {"exact", "agrees", "consensus"}
            self.warmup, self._agg_buffers_apart = 0, False

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        return (exchanges.exact if self.inner is None else super()._agg_bucket)(bucket, op)
