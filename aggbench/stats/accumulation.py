"""Meters of numbers and vectors.

A number or a 1-d tensor is one sample. A tensor with more dimensions is a batch of them, along
its first.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import routes
from aggbench.errors import InputError, choose, number_in
from aggbench.stats import sync
from aggbench.stats.metric import Metric


class Average(Metric):
    """A meter of the weighted mean of all ranks' numbers or vectors.

    Args:
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import Average
        >>> loss = Average()
        >>> loss.update(1.0, weight=3)
        >>> loss.update(5.0)
        >>> loss.compute()
        2.0
    """

    _reductions = MappingProxyType({"total": "sum", "weight": "sum"})

    def update(self, value: Any, weight: float = 1) -> None:
        """Add a sample or a batch.

        Args:
            value: a number or a 1-d tensor is one sample. A tensor with more dimensions is a batch.
            weight: how often each sample counts. For a batch's mean loss, pass the batch's size.
        """
        weight = number_in("weight", float(weight), "[0, inf)")
        samples = self._tensor(value).double()
        samples = samples if samples.dim() > 1 else samples[None]
        if weight and samples.numel():
            total, weights = self._terms(samples).sum(0) * weight, len(samples) * weight
            self._add(len(samples), total=total, weight=samples.new_tensor(weights))

    def _terms(self, samples: Tensor) -> Tensor:
        return samples

    def _result(self, count: int, total: Tensor, weight: Tensor) -> Tensor:
        return total / weight


class GeometricAverage(Average):
    """A meter of the geometric mean of all ranks' numbers or vectors, none of them negative.

    It is the n-th root of the product of n samples, through logarithms so that it cannot overflow.

    Args:
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import GeometricAverage
        >>> speedup = GeometricAverage()
        >>> speedup.update(2.0)
        >>> speedup.update(8.0)
        >>> round(speedup.compute(), 6)
        4.0
    """

    def _terms(self, samples: Tensor) -> Tensor:
        if (samples < 0).any():
            raise InputError("a geometric mean needs values of at least 0: use Average")
        return samples.log()

    def _result(self, count: int, total: Tensor, weight: Tensor) -> Tensor:
        return (total / weight).exp()


class VariableAccumulation(Metric):
    """A meter that folds values with `accumulator = op(accumulator, value)`, in float64.

    `compute` returns the accumulator and the number of samples.

    Args:
        op: the function that folds. It gets a batch whole if it reduces that, as `a + x.sum(0)`
            does, and must then not care where batches end. Otherwise it gets each sample.
        initial: the first accumulator.
        reduce: how two ranks' accumulators combine: `sum`, `min`, `max` or `product`, to which
            `initial` must be neutral. That cannot be told from `op`, so without it the meter keeps
            every value, and `compute` gathers all ranks' and folds them in rank order.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import VariableAccumulation
        >>> squares = VariableAccumulation(lambda total, x: total + x**2, reduce="sum")
        >>> squares.update(3)
        >>> squares.update(4)
        >>> squares.compute()
        (tensor(25., dtype=torch.float64), 2)
    """

    def __init__(
        self,
        op: Callable[[Tensor, Tensor], Any],
        *,
        initial: float = 0.0,
        reduce: str | None = None,
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not callable(op):
            raise TypeError(f"op must be a function (accumulator, value), not {op!r}")
        self._op, self._initial = op, initial
        self._reduce = None if reduce is None else choose("reduction", reduce, sync.OPS)
        self._reductions = {"accumulator": self._reduce} if self._reduce else {"values": "local"}
        super().__init__(device=device, group=group)

    def _options(self) -> dict[str, Any]:
        return {"reduce": self._reduce}

    def update(self, value: Any) -> None:
        """Add a sample or a batch.

        Args:
            value: a number or a 1-d tensor is one sample. A tensor with more dimensions is a batch.
        """
        value, state = self._tensor(value).to(torch.float64, copy=True), self._state
        if not value.numel():
            return
        if self._reduce:
            state["accumulator"] = self._fold(state["accumulator"], value)
        else:
            state["values"].append(value)
        state["count"] += len(value) if value.dim() > 1 else 1

    def _fold(self, accumulator: Tensor | None, value: Tensor) -> Tensor:
        if accumulator is None:
            accumulator = value.new_tensor(self._initial)
        result = self._tensor(self._op(accumulator.to(value.device, copy=True), value)).double()
        if value.dim() > 1 and result.dim() == value.dim():
            result = accumulator
            for sample in value:
                result = self._tensor(self._op(result, sample)).double()
        return result

    def _result(self, count: int, accumulator: Tensor | None = None) -> tuple[Any, int]:
        if not self._reduce:
            mine = [value.cpu().numpy() for value in self._state["values"]]
            for values in routes.gather_objects(mine, self.group):
                for value in values:
                    accumulator = self._fold(accumulator, self._tensor(value))
        return accumulator, count
