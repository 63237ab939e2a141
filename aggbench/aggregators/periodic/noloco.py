"""DiLoCo with no step that involves all ranks."""

import math
from collections.abc import Generator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench import Aggregation, Anchor, Bucket, exchanges
from aggbench.errors import flag, number_in, whole_number
from aggbench.kernels import is_finite


class NoLoCoAggregation(Aggregation):
    """Every `period` calls the ranks pair off at random, and each moves towards its pair's mean.

        velocity = outer_momentum · velocity + (anchor − the pair's mean of weights)
        anchor = anchor − outer_lr · velocity,  weights = anchor

    The paper adds the pair's mean change and a pull towards its mean anchor, at one rate. Their sum
    is the term above, so only the weights travel. Of an odd number of ranks, one steps alone. The
    first call averages exactly, and sets the anchor.

    Args:
        seed: of the pairs.
        offload: keep the anchor and the velocity in the host's memory.

    Kolehmainen et al., "NoLoCo: No-all-reduce Low Communication Training Method for Large
    Models", 2025.
    """

    ops = ("avg",)
    target = "weights"
    neighbors_only = True
    claims = frozenset({"agrees_eventually"})
    warmup = 1
    _agg_ignores_shapes = _agg_buffers_apart = True

    def __init__(
        self,
        period: int = 50,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.5,
        seed: int = 0,
        use_cuda: bool = False,
        *,
        offload: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.period, self.offload = whole_number("period", period, 1), flag("offload", offload)
        self.outer_lr = number_in("outer_lr", outer_lr, "(0, inf)")
        self.outer_momentum = number_in("outer_momentum", outer_momentum, "[0, 1)")
        self._pairs = exchanges.Neighbors("random", seed=seed)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Generator[Any, None, Tensor | None]:
        self._pairs.matrices(bucket)  # The ranks compare their seeds in the first call.
        if bucket.holds_buffers:
            yield from self._pairs.mix(bucket, op)
            return None
        anchor = Anchor(bucket, self.offload)
        if not anchor.is_set:
            yield from anchor.set_to_mean()
            return None
        anchor.restart(together=False)
        yield from self._pairs.mix(bucket, op)
        if not is_finite(change := anchor.change()):
            return change.fill_(math.nan)
        anchor.step(change, self.outer_lr, self.outer_momentum, nesterov=False)
        return None
