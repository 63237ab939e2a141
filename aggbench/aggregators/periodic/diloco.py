"""DiLoCo, and its streaming form."""

import math
from collections.abc import Collection, Generator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench import Aggregation, Anchor, Bucket, create_child, exchanges
from aggbench.errors import InputError, flag, number_in, whole_number
from aggbench.kernels import is_finite


class DiLoCoAggregation(Aggregation):
    """DiLoCo: ranks train on their own, and their mean change is the gradient of an outer SGD.

        change = the ranks' mean of (anchor − weights)               (`delay` calls before its turn)
        velocity = outer_momentum · velocity + change
        anchor = anchor − outer_lr · (change + outer_momentum · velocity)
        weights = alpha · weights + (1 − alpha) · anchor

    It exchanges in calls 0, `period`, 2 × `period` and so on. The first averages the whole model
    exactly, and sets the anchor. Module buffers are always averaged exactly. Weights that were
    loaded become the new anchor; see `aggbench.Anchor`. The only op is `avg`. State is the anchor,
    the velocity unless `outer_momentum` is 0, and one fragment while it travels.

    **Streaming.** With `fragments` or `delay`, training goes on while a part of the model travels.

    - Numbered blocks, such as `layers.3`, are dealt out to the fragments in turn. Where that would
      make the largest fragment a tenth larger, single layers are, each with its bias. No tensor is
      cut. With those fragments, and the first call made before the first step, the trajectory is
      torchft's.
    - With `fragments` or `alpha` the ranks' weights stay apart. Before you evaluate or export,
      average them with `create("allreduce").agg_model()`, as `train` and the integrations do.
    - An `inner` that is exchanged in two rounds (`fp8`, `qsgd`, `sign`, `codebook`, `powersgd`)
      gives each round half of the delay, so it needs `delay=2` to hide both. All ranks must then
      save their state at the same step, and before the process group is destroyed.
    - A collective of your own on the strategy's group waits for what is in flight there. If you
      make one in every step, give the strategy `group=dist.new_group()`.

    From [Douillard et al., 2023](https://arxiv.org/abs/2311.08105), and for streaming
    [Douillard et al., 2025](https://arxiv.org/abs/2501.18512). `examples/muloco.py` puts it around
    Muon, as [Thérien et al., 2025](https://arxiv.org/abs/2505.23725) do.

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that computes the mean change.
        outer_lr: the rate of the outer optimizer.
        outer_momentum: its Nesterov momentum.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        fragments: parts of the model that take turns. It must divide `period`. Fragment i, from 1,
            has its turn at call i × period / fragments of each period.
        delay: a fragment's change is sent so many calls before its turn. It must be below period /
            fragments.
        alpha: the share of its own weights that a rank keeps at a turn. At 1 the ranks never mix.
        offload: keep the anchor and the velocity in pinned host memory. They visit the GPU a bucket
            at a time, so use `fragments` or `bucket_mb` to lower the peak. This has never run on a
            GPU.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> aggregate = aggbench.create("diloco:period=2,outer_lr=1,outer_momentum=0.5").agg_model()
        >>> for weight in (0.0, 1.0, 2.0):  # As local steps would move it.
        ...     _ = model.weight.data.fill_(weight)
        ...     aggregate(model)
        >>> model.weight.item()  # The change of 2, and half of the velocity.
        3.0
    """

    ops: Collection[str] = ("avg",)
    target = "weights"
    warmup = 1
    _agg_ignores_shapes = _agg_buffers_apart = True

    def __init__(
        self,
        period: int = 8,
        inner: Any = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        use_cuda: bool = False,
        *,
        fragments: int = 1,
        delay: int = 0,
        alpha: float = 0.0,
        offload: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.period = whole_number("period", period, 1)
        self.inner = None if inner is None else create_child("inner", inner, synchronous=True)
        if self.inner is not None and self.inner.group not in (None, group):
            name = type(self.inner).__name__
            raise InputError(f"the inner {name} is on another group: leave its group out")
        if self.inner is not None and self.inner._agg_needs_plain_sgd:
            raise InputError(
                "inner must give the mean change, and this one gives signs: in place of demo, use "
                "dcttopk:decay=0.999"
            )
        self.outer_lr = number_in("outer_lr", outer_lr, "(0, inf)")
        self.outer_momentum = number_in("outer_momentum", outer_momentum, "[0, 1)")
        self.alpha, self.offload = number_in("alpha", alpha, "[0, 1]"), flag("offload", offload)
        self._agg_fragments = whole_number("fragments", fragments, 1)
        self._agg_delay = whole_number("delay", delay, 0)
        if period % fragments or delay >= period // fragments:
            least = fragments * max(delay + 1, -(-period // fragments))
            raise InputError(
                f"fragments={fragments} must divide period={period}, and delay={delay} must be "
                f"below their quotient: use a period such as {least}"
            )
        self.claims = {"agrees_eventually" if self.alpha else "agrees"}

    def _agg_bucket(self, bucket: Bucket, op: str) -> Generator[Any, None, Tensor | None]:
        if bucket.holds_buffers:
            yield from () if bucket.due_in else exchanges.exact(bucket, op)
            return None
        anchor = Anchor(bucket, self.offload)
        if bucket.due_in:
            if anchor.is_set:
                bucket.defer(self.__average(bucket, anchor.change_to_send()), bucket.due_in)
            return None
        if not anchor.is_set:
            yield from anchor.set_to_mean()
            return None
        if (change := anchor.sent_change()) is None:
            change = anchor.change(keep_layers=self.alpha > 0, widen=self.inner is not None)
            yield from self.__average(bucket, change)
        if not is_finite(change):
            return None if anchor.restart(together=True) else change.fill_(math.nan)
        anchor.step(change, self.outer_lr, self.outer_momentum, alpha=self.alpha)
        return None

    def __average(self, bucket: Bucket, change: Tensor) -> Generator[Any, None, None]:
        if self.inner is not None:
            yield from self.inner._agg_async(change, "avg")
            return
        # A 16-bit model's change travels in 16 bits.
        if change.dtype == bucket.dtype or self.offload:
            narrow = change.to(bucket.dtype)
        else:
            narrow = bucket.scratch("narrow", change.shape, bucket.dtype).copy_(change)
        yield from exchanges.exact(bucket, "avg", narrow)
        change.copy_(narrow)
