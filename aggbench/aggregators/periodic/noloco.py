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
    """NoLoCo: every `period` calls the ranks pair off at random, and move towards the pair's mean.

        velocity = outer_momentum · velocity + (anchor − the pair's mean of weights)
        anchor = anchor − outer_lr · velocity,  weights = anchor

    The first call averages exactly, and sets the anchor. After it, a rank waits for one partner in
    each period. Of an odd number of ranks, one steps alone. The ranks' weights differ, so average
    them before you evaluate or export. A NaN spreads from partner to partner. The only op is `avg`.

    The paper adds the pair's mean change and a pull towards its mean anchor, at one rate. Their sum
    is the term above, so only the weights travel: half of what the reference code sends.

    From [Kolehmainen et al., 2025](https://arxiv.org/abs/2506.10911).

    Args:
        period: calls per exchange.
        outer_lr: the rate of the outer step.
        outer_momentum: its momentum.
        seed: of the pairs.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        offload: keep the anchor and the velocity in the host's memory, as for `diloco`.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> aggregate = aggbench.create("noloco:period=2,outer_lr=0.5").agg_model()
        >>> for weight in (0.0, 1.0, 2.0):  # As local steps would move it.
        ...     _ = model.weight.data.fill_(weight)
        ...     aggregate(model)
        >>> model.weight.item()  # Half of the change.
        1.0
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
