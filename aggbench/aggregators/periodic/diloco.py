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
    """Ranks train on their own, and their mean change is the gradient of an outer SGD.

        change = the ranks' mean of (anchor − weights)               (`delay` calls before its turn)
        velocity = outer_momentum · velocity + change
        anchor = anchor − outer_lr · (change + outer_momentum · velocity)
        weights = alpha · weights + (1 − alpha) · anchor

    The first call averages exactly, and sets the anchor. Module buffers are always averaged
    exactly. Weights that were loaded become the new anchor.

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that computes the mean change.
        outer_lr, outer_momentum: of the outer optimizer, which has Nesterov's momentum.
        fragments: parts of the model that take turns, period / fragments calls apart.
        delay: the calls for which a fragment's change travels while training goes on.
        alpha: the share of its own weights that a rank keeps.
        offload: keep the anchor and the velocity in the host's memory.

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023, and
    "Streaming DiLoCo with overlapping communication: Towards a Distributed Free Lunch", 2025.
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
