"""Local steps, and an average of the weights every so many of them."""

from typing import Any

import torch.distributed as dist

from aggbench import Aggregation, Bucket, DiLoCoAggregation, exchanges


class LocalSGDAggregation(DiLoCoAggregation):
    """Local SGD: ranks train on their own, and average their weights in every `period`-th call.

        weights = the ranks' mean of weights        (in calls 0, period, 2 · period and so on)

    With `inner` it is DiLoCo with an outer rate of 1 and no outer momentum, and has only `avg`:

        anchor = anchor − inner(anchor − weights),  weights = anchor

    From [Stich, 2019](https://arxiv.org/abs/1805.09767).

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that carries the change since the anchor.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> aggregate = aggbench.create("localsgd:period=2,inner=(topk:ratio=0.5)").agg_model()
        >>> for step in range(3):  # As local steps would move them.
        ...     _ = model.weight.data.copy_(step * torch.tensor([[1.0, 4.0, 2.0, 3.0]]))
        ...     aggregate(model)
        >>> model.weight.data  # Half of the change has been sent, and the rest is kept for later.
        tensor([[0., 8., 0., 6.]])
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
