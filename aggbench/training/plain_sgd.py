"""Noticing an optimizer that would change the whole update of a strategy such as `demo` again."""

import warnings
import weakref
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.hierarchical import HierarchicalAggregation
from aggbench.aggregators.partition import PartitionAggregation


def strategy_of(strategy: Aggregation, name: str) -> Aggregation:
    """The one that aggregates a parameter's gradient, once any hosts have been found."""
    if isinstance(strategy, PartitionAggregation):
        return strategy_of(strategy.matched if strategy.match.search(name) else strategy.rest, name)
    if isinstance(strategy, HierarchicalAggregation) and strategy._agg_hosts.count > 1:
        return strategy_of(strategy.between, name)
    return strategy


def _is_plain(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Adam with no moments takes the sign of its input, which leaves a sign as it is."""
    return not group["momentum"] if isinstance(optimizer, SGD) else group.get("betas") == (0, 0)


def watch(strategy: Aggregation, model: nn.Module) -> None:
    """Warn at the first step of an optimizer that is not plain SGD where that is needed."""
    if not strategy._agg_needs_plain_sgd:
        return
    unseen, alive = {id(p): name for name, p in model.named_parameters()}, weakref.ref(strategy)

    def look(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups if unseen and (root := alive()) else ():
            names = [unseen.pop(id(p)) for p in group["params"] if id(p) in unseen]
            for part in {strategy_of(root, name) for name in names}:
                if part._agg_needs_plain_sgd and isinstance(part, HierarchicalAggregation):
                    problem = "gives plain gradients on one host, and not signs: leave it out"
                elif part._agg_needs_plain_sgd and not _is_plain(optimizer, group):
                    problem = (
                        f"gives the whole update, and this {type(optimizer).__name__} changes it "
                        "again: use torch.optim.SGD with no momentum, at a rate that would suit "
                        "Adam, and do not clip"
                    )
                else:
                    continue
                warnings.warn(f"{type(part).__name__} {problem}", stacklevel=3)

    weakref.finalize(strategy, register_optimizer_step_pre_hook(look).remove)
