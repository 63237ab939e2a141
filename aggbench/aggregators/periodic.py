"""Local steps, and an average of the weights every so many of them."""

import math
import warnings
from collections.abc import Generator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import Aggregation, Bucket, create_child, exchanges
from aggbench.errors import InputError, number_in, whole_number
from aggbench.kernels import is_finite


class LocalSGDAggregation(Aggregation):
    """Ranks train on their own, and average their weights on every `period`-th call.

    The first call averages exactly, and sets the anchor. With `inner`, later ones compute

        anchor = anchor − inner(anchor − weights),  weights = anchor

    Module buffers are always averaged exactly. Weights that were loaded become the new anchor.

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that carries the change since the anchor.

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.
    """

    target = "weights"
    _agg_ignores_shapes = True

    def __init__(
        self,
        period: int = 8,
        inner: Any = None,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        self.period = whole_number("period", period, 1)
        self.inner = None if inner is None else create_child("inner", inner, synchronous=True)
        if self.inner is not None and self.inner.group not in (None, group):
            name = type(self.inner).__name__
            raise InputError(f"the inner {name} is on another group: leave its group out")
        self.claims = {"exact", "agrees", "consensus"}
        if self._is_anchored():
            self.ops, self.claims, self.warmup = ("avg",), {"agrees"}, 1
            self._agg_buffers_apart = True

    def _is_anchored(self) -> bool:
        return self.inner is not None

    def _outer_step(self, bucket: Bucket, anchor: Tensor, change: Tensor) -> None:
        anchor -= change

    def _reset_outer_step(self, bucket: Bucket, layers: list[int]) -> None:
        """Those layers of the bucket have a new anchor."""

    def _agg_bucket(self, bucket: Bucket, op: str) -> Generator[Any, None, Tensor | None]:
        if not self._is_anchored() or bucket.holds_buffers:
            yield from exchanges.exact(bucket, op)
            return None
        anchor = bucket.state_tensor("anchor")
        if not all(state.get("begun") for state in bucket.layer_states):
            yield from exchanges.exact(bucket, op)
            finite = bool(bucket.add_to(anchor, keep=0))
            for state in bucket.layer_states if finite else ():
                state["begun"] = True
            return None
        change = yield from self._mean_change(bucket, anchor)
        if not is_finite(change):
            return anchor if self._anchor_anew(bucket, anchor) else change.fill_(math.nan)
        if any(bucket.replaced):
            raise InputError(
                f"the weights were replaced, and the inner {type(self.inner).__name__} does not "
                "pass that on as NaN: make a new strategy after loading weights"
            )
        self._outer_step(bucket, anchor, change)
        return anchor

    def _mean_change(self, bucket: Bucket, anchor: Tensor) -> Generator[Any, None, Tensor]:
        if any(bucket.replaced):
            change = torch.full_like(anchor, math.nan)  # Which tells the other ranks.
        else:
            layers, change = bucket.layers, bucket.output()
            parts = zip(bucket.split(anchor), layers, bucket.split(change), strict=True)
            for start, now, part in parts:
                # The ranks started from the anchor as their dtype rounds it.
                torch.sub(start.to(bucket.dtype), now, out=part)
        if self.inner is None:
            yield from exchanges.exact(bucket, "avg", change := change.to(bucket.dtype))
        else:
            yield from self.inner._agg_async(change, "avg")
        return change

    def _anchor_anew(self, bucket: Bucket, anchor: Tensor) -> bool:
        """If any ranks' weights were replaced, their mean becomes the anchor."""
        counts = anchor.new_tensor([any(bucket.replaced), *bucket.replaced])
        dist.all_reduce(counts, group=self.group)
        ranks, *by_layer = counts.tolist()
        if not ranks:
            return False
        total = torch.zeros_like(anchor)
        if any(bucket.replaced):
            bucket.add_to(total)
        dist.all_reduce(total, group=self.group)
        if not is_finite(total):
            return False
        torch.div(total, ranks, out=anchor)
        self._reset_outer_step(bucket, [index for index, count in enumerate(by_layer) if count])
        warnings.warn(
            f"the weights were replaced from outside, so {type(self).__name__} starts anew from "
            "them. To resume a run instead, load the strategy's state too",
            stacklevel=2,
        )
        return True


class DiLoCoAggregation(LocalSGDAggregation):
    """Local SGD whose mean change is the gradient of an outer SGD with Nesterov momentum.

        change = the ranks' mean of (anchor − weights)
        velocity = outer_momentum · velocity + change
        anchor = anchor − outer_lr · (change + outer_momentum · velocity),  weights = anchor

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that computes the mean change.
        outer_lr, outer_momentum: of the outer optimizer.

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
    """

    def __init__(
        self,
        period: int = 8,
        inner: Any = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(period, inner, use_cuda, group=group)
        self.outer_lr = number_in("outer_lr", outer_lr, "(0, inf)")
        self.outer_momentum = number_in("outer_momentum", outer_momentum, "[0, 1)")

    def _is_anchored(self) -> bool:
        return True

    def _outer_step(self, bucket: Bucket, anchor: Tensor, change: Tensor) -> None:
        velocity = bucket.state_tensor("velocity").mul_(self.outer_momentum).add_(change)
        anchor.sub_(change, alpha=self.outer_lr)
        anchor.sub_(velocity, alpha=self.outer_lr * self.outer_momentum)

    def _reset_outer_step(self, bucket: Bucket, layers: list[int]) -> None:
        velocities = bucket.split(bucket.state_tensor("velocity"))
        for index in layers:
            velocities[index].zero_()
