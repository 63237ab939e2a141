"""Averaging weights every so many steps."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import registry
from aggbench.aggregators.allreduce import all_reduce
from aggbench.aggregators.base import lets_ranks_drift, warm_up_periods
from aggbench.aggregators.compressed import wide_output
from aggbench.aggregators.direct import DirectAggregation
from aggbench.errors import InputError, whole_number
from aggbench.kernels import dense, flags
from aggbench.packing.layers import Layers


class LocalSGDAggregation(DirectAggregation):
    """Ranks train on their own, and average their weights on every `period`-th call.

    The first call averages exactly, and sets the anchor. With `inner`, later ones compute

        anchor = anchor − inner(anchor − weights),  weights = anchor

    Module buffers are always averaged exactly.

    Args:
        period: calls per exchange.
        inner: a gradient strategy, or its spec, that carries the change since the anchor.

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.
    """

    target = "weights"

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
        self.inner = None if inner is None else registry.create(inner, group=group)
        if self.inner is not None:
            name = type(self.inner).__name__
            if self.inner.target == "weights" or lets_ranks_drift(self.inner):
                raise InputError(
                    f"inner must aggregate gradients over all ranks in every call, and {name} "
                    "does not: use one such as qsgd or topk"
                )
            if self.inner.group is not group:
                raise InputError(f"the inner {name} is on another group: give both the same")
        self.claims = {"exact", "agrees", "consensus"}
        if self._is_anchored():
            self.ops, self.claims, self._buffers_apart = ("avg",), {"agrees"}, True
            self.warmup = 1 + self.period * (warm_up_periods(self.inner) if self.inner else 0)

    def _is_anchored(self) -> bool:
        return self.inner is not None

    def _outer_step(self, anchor: Tensor, change: Tensor, layers: Layers) -> None:
        anchor -= change

    def _reduce(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        if not self._is_anchored() or layers.pack.only_buffers:
            return all_reduce(layers, op, denom, self.group)
        anchor = self._kept("anchor", layers)
        if not self._begun():
            mean = all_reduce(layers, "avg", None, self.group, layers.pack.dtype == torch.float16)
            if dense.accumulate(anchor, layers.tensors() if mean is None else [mean], 0.0):
                self._begin()
            return mean
        change = self._mean_change(anchor, layers)
        if not flags.is_finite(change):
            return layers.output().fill_(math.nan)
        self._outer_step(anchor, change, layers)
        return anchor

    def _mean_change(self, anchor: Tensor, layers: Layers) -> Tensor:
        weights, dtype = layers.tensors(), layers.pack.dtype
        change = wide_output(layers)
        parts = zip(
            dense.parts(anchor, weights), weights, dense.parts(change, weights), strict=True
        )
        for start, now, part in parts:
            # The ranks started from the anchor as their dtype rounds it.
            torch.sub(start.to(dtype), now, out=part)
        if self.inner is not None:
            return self.inner._agg(change, "avg", None).reshape(-1)
        sent = change.to(dtype)
        all_reduce(Layers.of(sent), "avg", None, self.group)
        return sent.view(-1)
