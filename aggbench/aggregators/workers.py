"""The mean of gradients within a host, whose ranks act as one worker of a strategy for weights."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

import aggbench
from aggbench import torch_private
from aggbench.aggregators import children, schedule
from aggbench.backend import default_group
from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation


def _with_workers(strategy: "Aggregation") -> list[Any]:
    family = children.family(strategy)
    return [each for each in family if each._agg_hosts is not None and each.target == "weights"]


def are_hosts(strategy: "Aggregation") -> bool:
    """Whether a strategy aggregates weights between hosts, which must then average gradients."""
    return schedule.usual_target(strategy) == "weights" and bool(_with_workers(strategy))


@torch_private.never_compiled
class GradientMean:
    """What `agg_grad` returns for such a strategy. It covers the whole model, in a partition too.

    Args:
        layout: the arguments of `agg_grad` that choose one.
    """

    def __init__(self, strategy: "Aggregation", **layout: Any) -> None:
        self._strategy, self._layout = strategy, layout
        self._members = _with_workers(strategy)

    def _host(self) -> Any:
        """The strategy whose hosts have several ranks, if there is one. All ranks ask together."""
        children.connect(self._strategy)
        found = [each for each in self._members if each._agg_hosts.size > 1]
        if len({each._agg_hosts._group_within(each) for each in found}) > 1:
            raise InputError(
                "the strategies for weights have different hosts, and a rank can belong to one "
                "worker only: give them the same ranks_per_host, and put neither inside the other"
            )
        return found[0] if found else None

    def group(self) -> dist.ProcessGroup | None:
        """That of this rank's host, or None if the rank is alone there."""
        with default_group.group_of_one():
            host = self._host()
            return host and host._agg_hosts._group_within(host)

    def average(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        hosts = self._members[0]._agg_hosts
        mean = hosts._gradient_mean = hosts._gradient_mean or aggbench.create("allreduce")
        if (group := self.group()) is not None:
            mean.group = group
            mean.agg_grad(**self._layout)(model, op, denom)

    def __call__(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        """The first step may ask for `agg_model` only after it has averaged its gradients."""
        driver, hosts = self._strategy._agg_driver, self._members[0]._agg_hosts
        if hosts._gradient_mean and not (
            driver.has_bound_weights or driver.states["weights"].calls
        ):
            raise InputError(
                "agg_grad() of this strategy averages within a host only, so the hosts would drift "
                "apart: also call agg_model()(model) after each step of the optimizer, or use "
                "aggbench.training.AggregatingOptimizer, which does both"
            )
        self.average(model, op, denom)
